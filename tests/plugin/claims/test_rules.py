"""The six rules of docs/architecture.md."""

import contextlib
import errno
import os
import shutil
import threading
from concurrent import futures
from pathlib import Path

import pytest

from gpu_dra.claims.ledger import Ledger
from gpu_dra.deadline import Deadline
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.errors import PluginError


@pytest.fixture
def stuck(monkeypatch):
    """Paths that cannot be unlinked, even by root."""
    paths, unlink = set(), os.unlink

    def guarded(path, **options):
        if Path(path) in paths:
            raise PermissionError(errno.EPERM, "Operation not permitted", path)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", guarded)
    yield paths
    paths.clear()


@pytest.fixture
def threads():
    with futures.ThreadPoolExecutor(64) as threads:
        yield threads


def fail(*_):
    raise PluginError("injected")


def assert_held(rig, device):
    with pytest.raises(PluginError, match="is held by claim"):
        rig.prepare(rig.claim(device))


class TestUnprepareIsReal:
    def test_it_removes_every_file_and_frees_the_gpus(self, rig):
        before = rig.files()
        claim = rig.prepared("gpu-0", "gpu-1")
        assert rig.files() != before
        rig.unprepare(claim)
        assert rig.files() == before
        rig.prepared("gpu-0", "gpu-1")

    def test_it_needs_no_claim_no_gpu_and_no_earlier_process(self, rig, node):
        before = rig.files()
        claim = rig.prepared("gpu-0")
        rig.allocations.clear()
        node.fault("nvmlInit", error="DRIVER_NOT_LOADED")
        rig.restart()
        rig.unprepare(type(claim)(claim.uid))
        assert rig.files() == before

    def test_what_remains_is_an_error_and_keeps_the_gpu_until_the_retry(self, rig, stuck):
        before = rig.files()
        claim = rig.prepared("gpu-0")
        stuck.add(rig.spec_file(claim))
        with pytest.raises(PermissionError):
            rig.unprepare(claim)
        assert rig.ledger.read(claim.uid)
        assert_held(rig, "gpu-0")

        stuck.clear()
        rig.unprepare(claim)
        assert rig.files() == before


class TestAFailedPrepareLeavesNothing:
    def test_when_the_disk_is_full(self, rig):
        before = rig.files()
        claim = rig.claim("gpu-0", "gpu-1")
        Path(f"{rig.spec_file(claim)}.tmp").symlink_to("/dev/full")
        with pytest.raises(OSError, match="No space left"):
            rig.prepare(claim)
        assert rig.files() == before

    def test_when_it_fails_after_the_last_step(self, rig, monkeypatch):
        before = rig.files()
        monkeypatch.setattr(Ledger, "mark_prepared", fail)
        with pytest.raises(PluginError, match="injected"):
            rig.prepared("gpu-0")
        assert rig.files() == before

    def test_when_only_its_second_gpu_is_taken(self, rig):
        rig.prepared("gpu-1")
        before = rig.files()
        with pytest.raises(PluginError, match="is held by claim"):
            rig.prepared("gpu-0", "gpu-1")
        assert rig.files() == before

    def test_an_undo_that_fails_is_reported_remembered_and_retried(self, rig, stuck, monkeypatch):
        before = rig.files()
        claim = rig.claim("gpu-0")
        stuck.add(rig.spec_file(claim))
        with monkeypatch.context() as patch:
            patch.setattr(Ledger, "mark_prepared", fail)
            with pytest.raises(PluginError, match=r"injected; the rollback failed.*not permitted"):
                rig.prepare(claim)
        rig.restart()
        rig.sweep()
        assert_held(rig, "gpu-0")

        stuck.clear()
        rig.sweep()
        assert rig.files() == before


class TestHealthIsCheckedOnEveryPrepare:
    def test_a_gpu_that_was_lost_since_the_last_scan_is_refused(self, rig, node, uuids):
        node.lose(uuids["gpu-0"])
        with pytest.raises(
            PluginError, match=f"gpu-0 \\({uuids['gpu-0']}\\) is unhealthy: it is lost"
        ):
            rig.prepared("gpu-1", "gpu-0")

    @pytest.mark.parametrize("restart", [False, True])
    def test_a_repeat_is_refused_and_leaves_the_running_pod_alone(self, rig, node, uuids, restart):
        claim = rig.claim("gpu-0")
        grants, before = rig.prepare(claim), rig.files()
        node.lose(uuids["gpu-0"])
        if restart:
            rig.restart()
        with pytest.raises(PluginError, match="is lost"):
            rig.prepare(claim)
        assert rig.files() == before

        node.reset(uuids["gpu-0"])
        assert rig.prepare(claim) == grants


class TestSharedStateHasOneGuard:
    @pytest.mark.parametrize("instances", [1, 2])
    def test_of_six_claims_that_race_for_a_gpu_one_wins(self, rig, threads, monkeypatch, instances):
        # Racers that read the holders wait here for each other, if nothing keeps them apart.
        meeting, holders = threading.Barrier(2), Ledger.holders

        def holders_then_meet(ledger, gpu):
            found = holders(ledger, gpu)
            with contextlib.suppress(threading.BrokenBarrierError):
                meeting.wait(0.3)
            return found

        monkeypatch.setattr(Ledger, "holders", holders_then_meet)
        plugins = [rig.lifecycle, rig.second_instance()][:instances] * 6
        claims = [rig.claim("gpu-0") for _ in range(6)]

        calls = [
            threads.submit(plugin.prepare, claim, Deadline.after(20))
            for plugin, claim in zip(plugins, claims, strict=False)
        ]

        [winner] = [c for c, call in zip(claims, calls, strict=True) if not call.exception()]
        refusals = [str(call.exception()) for call in calls if call.exception()]
        assert all(f"is held by claim {winner}" in refusal for refusal in refusals)
        assert [claim for claim in claims if rig.spec_file(claim).exists()] == [winner]

    def test_an_unprepare_cannot_overtake_a_slow_prepare(self, rig, threads):
        before, claim = rig.files(), rig.claim("gpu-0")
        fetching, answer = threading.Event(), threading.Event()
        rig.before_fetch = lambda _: (fetching.set(), answer.wait(20))
        prepare = threads.submit(rig.prepare, claim)
        fetching.wait(20)
        with pytest.raises(PluginError, match="timed out waiting"):
            rig.unprepare(claim, seconds=0.05)
        answer.set()
        prepare.result()
        rig.unprepare(claim)
        assert rig.files() == before

    def test_claims_that_want_gpus_in_opposite_orders_do_not_deadlock(self, rig, threads):
        orders = [("gpu-0", "gpu-1", "gpu-2"), ("gpu-2", "gpu-1", "gpu-0")] * 20
        claims = [rig.claim(*order, admin_access=True) for order in orders]
        assert [len(grants) for grants in threads.map(rig.prepare, claims)] == [3] * 40


class TestNoNodeWideLockAcrossIo:
    """The slow work lasts until the test ends it, so whatever waited for it would time out."""

    @pytest.mark.parametrize("slow_part", ["fetch", "step"])
    def test_a_slow_claim_delays_no_other(self, rig, threads, monkeypatch, slow_part):
        slow, began, may_end = rig.claim("gpu-0"), threading.Event(), threading.Event()
        apply = WriteSpec.apply

        def linger(part, uid):
            if (part, uid) == (slow_part, slow.uid):
                began.set()
                may_end.wait(60)

        rig.before_fetch = lambda claim: linger("fetch", claim.uid)
        monkeypatch.setattr(
            WriteSpec, "apply", lambda s, *rest: (linger("step", s.claim_uid), apply(s, *rest))
        )
        call = threads.submit(rig.prepare, slow, 60)
        try:
            assert began.wait(20)
            other = rig.claim("gpu-1")
            rig.prepare(other, seconds=5)
            rig.unprepare(other, seconds=5)
            assert not call.done()
        finally:
            may_end.set()
        assert call.result()

    def test_a_slow_gpu_delays_no_other_and_not_its_own_release(self, rig, node, uuids, threads):
        owner = rig.prepared("gpu-0")
        node.fault("nvmlDeviceGetMemoryInfo", delay=600, gpu=uuids["gpu-0"])
        queued = [threads.submit(rig.prepare, rig.claim("gpu-0")) for _ in range(20)]
        try:
            rig.prepare(rig.claim("gpu-1"), seconds=5)
            rig.unprepare(owner, seconds=5)
            assert not any(call.done() for call in queued)
        finally:
            node.clear_faults()


class TestTheNodeIsTheTruth:
    @pytest.mark.parametrize(
        "damage",
        [
            lambda rig, claim: rig.spec_file(claim).unlink(),
            lambda rig, claim: rig.spec_file(claim).write_text("{"),
            lambda rig, claim: (rig.cdi_root / "k8s.gpu.nvidia.com-driver_files.yaml").unlink(),
            lambda rig, claim: shutil.rmtree(rig.cdi_root),
            lambda rig, claim: shutil.rmtree(rig.state),
        ],
        ids=["no spec", "bad spec", "no driver spec", "no CDI folder", "no records"],
    )
    def test_a_repeat_restores_what_is_missing_and_gives_the_same_ids(self, rig, damage):
        claim = rig.claim("gpu-0", "gpu-2")
        grants, before = rig.prepare(claim), rig.files()
        damage(rig, claim)
        assert rig.prepare(claim) == grants
        assert rig.files() == before

    def test_a_repeat_never_mounts_a_file_that_has_gone(self, rig, node):
        socket = node.driver_root / "run/nvidia-persistenced/socket"
        socket.parent.mkdir(parents=True)
        socket.touch()
        claim = rig.prepared("gpu-0")
        assert any(b"persistenced" in content for content in rig.files().values())
        socket.unlink()
        rig.prepare(claim)
        assert not any(b"persistenced" in content for content in rig.files().values())
