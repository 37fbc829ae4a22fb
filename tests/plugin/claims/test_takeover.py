"""The claims of NVIDIA's Go plugin, from checkpoints that these tests write."""

import json
import os
import socket
from concurrent import futures
from pathlib import Path

import pytest

from gpu_dra.claims import sweep
from gpu_dra.claims.inherit import checkpoint
from gpu_dra.cluster.api import StatusError
from gpu_dra.deadline import Deadline
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.mock import MockNode
from tests import go_plugin, mig, sharing
from tests.go_plugin import KIND, GoPlugin, listening
from tests.rig import NODE_NAME

SAMPLES = Path(__file__).parent / "samples"
PARTITION = "gpu-0-mig-3g40gb-9-4"


def on(node, folder):
    return GoPlugin(node, folder / "plugins/gpu.nvidia.com", folder / "cdi", NODE_NAME)


@pytest.fixture
def go(node, folder):
    return on(node, folder)


def traces(rig, claim):
    return [path for path in rig.folder.rglob("*") if claim.uid in path.name]


def require_held(rig, device, claim):
    with pytest.raises(PluginError, match=f"held by claim .*{claim.uid}"):
        rig.prepared(device)


@pytest.mark.parametrize(
    ("versions", "names_boot"), [(("v1", "v2"), True), (("v1", "v2"), False), (("v1",), False)]
)
def test_a_claim_is_held_and_then_released_whole_and_once(go, new_rig, versions, names_boot):
    claim, other = go.prepare("gpu-0", "gpu-1"), go.prepare("gpu-3")
    go.save(versions, names_boot)
    spec = go.spec_file(claim).read_bytes()
    rig = new_rig()
    assert rig.events() == ["ClaimInherited"] * 2
    rig.restart()
    assert (rig.events(), go.spec_file(claim).read_bytes()) == ([], spec)
    for device in ("gpu-0", "gpu-1"):
        require_held(rig, device, claim)
    rig.prepared("gpu-2")  # Another driver's device has that name.

    rig.unprepare(claim)
    rig.restart()
    assert (traces(rig, claim), go.listed()) == ([], {other.uid})
    rig.prepared("gpu-0")
    require_held(rig, "gpu-3", other)


@pytest.mark.parametrize("names_boot", [True, False])
def test_claims_of_an_earlier_boot_hold_nothing(go, node, new_rig, names_boot):
    go.prepare("gpu-0")
    go.save(names_boot=names_boot)
    os.utime(go.file, (0, go.file.stat().st_mtime - 1))
    node.reboot()
    new_rig().prepared("gpu-0")


def test_a_checkpoint_that_the_go_plugin_wrote_becomes_what_it_would_write(folder):
    """Both samples are its own: one before an unprepare, and one after."""
    file, after = folder / "checkpoint.json", (SAMPLES / "go-after.json").read_bytes()
    file.write_bytes((SAMPLES / "go-before.json").read_bytes())
    [uid] = set(json.loads(file.read_bytes())["v2"]["preparedClaims"]).difference(
        json.loads(after)["v2"]["preparedClaims"]
    )
    checkpoint.strike(file, uid, Deadline.after(5))
    assert file.read_bytes() == after


def test_releases_at_once_all_leave_the_checkpoint(go, new_rig):
    claims = [go.prepare("gpu-0", adminAccess=True) for _ in range(20)]
    rig = new_rig()
    rig.prepared("gpu-0")  # Admin access holds nothing.
    with futures.ThreadPoolExecutor(20) as threads:
        list(threads.map(rig.unprepare, claims))
    assert go.listed() == set()


def test_a_repeat_gives_the_go_plugins_id_which_brings_the_driver_too(go, new_rig, node, uuids):
    claim = go.prepare("gpu-0", config=[sharing.time_slice("Long")])
    rig = new_rig()
    rig.allocate(claim, "gpu-0")
    go.spec_file(claim).unlink()
    [grant] = rig.prepare(claim)
    assert grant.cdi_ids == (f"{KIND}={claim.uid}-gpu-0",)
    assert any(path.endswith("/libcuda.so.1") for path in rig.container(grant)[1])
    assert mig.gpu(node)["timeSlice"] == "long"

    node.lose(uuids["gpu-0"])
    with pytest.raises(PluginError, match="is unhealthy"):
        rig.prepare(claim)
    rig.allocate(claim, "gpu-1")
    with pytest.raises(PluginError, match="but now means gpu-1"):
        rig.prepare(claim)
    assert go.spec_file(claim).exists()


def test_a_missing_spec_is_written_at_the_start(go, new_rig):
    claim = go.prepare("gpu-1")
    go.spec_file(claim).unlink()
    [device] = new_rig().spec(claim)["devices"]
    assert device["name"] == f"{claim.uid}-gpu-1"
    assert device["containerEdits"]["deviceNodes"][0]["path"] == "/dev/nvidia1"


def test_a_share_has_the_go_plugins_id(new_rig):
    """After a reboot the kubelet prepares it afresh, and still passes that ID on."""
    rig = new_rig(consumable_shares=Shares(by_memory=True))
    claim = rig.claim("gpu-0", **sharing.share(memory="1Gi"))
    assert rig.prepare(claim)[0].cdi_ids[0] == f"{KIND}={claim.uid}-gpu-0"


@pytest.mark.parametrize(
    "evidence", [{"config": [sharing.time_slice("Long")]}, {"applied": {"timeSliceApplied": True}}]
)
def test_a_time_slice_is_reset_and_other_gpus_are_left_alone(go, new_rig, node, evidence):
    claims = go.prepare("gpu-0", **evidence), go.prepare("gpu-1")
    admin = go.prepare("gpu-0", adminAccess=True, **evidence)
    go.set_gpu("gpu-0", timeSlice="long")
    go.set_gpu("gpu-1", timeSlice="short")
    rig = new_rig()
    rig.unprepare(admin)
    assert mig.gpu(node)["timeSlice"] == "long"
    for claim in claims:
        rig.unprepare(claim)
    assert [mig.gpu(node, name)["timeSlice"] for name in ("gpu-0", "gpu-1")] == ["default", "short"]


@pytest.mark.parametrize("also_unreadable", [False, True])
def test_a_gpu_without_compute_modes_is_released(go, new_rig, node, also_unreadable):
    claim = go.prepare("gpu-0", config=[sharing.time_slice("Long")])
    go.set_gpu("gpu-0", timeSlice="long")
    node.fault("nvmlDeviceSetComputeMode", error="NOT_SUPPORTED")
    if also_unreadable:
        node.fault("nvmlDeviceGetComputeMode", error="NOT_SUPPORTED")
        node.fault("nvidia-smi", error="UNKNOWN", times=1)
    new_rig().unprepare(claim)
    assert (go.listed(), mig.gpu(node)["timeSlice"]) == (set(), "default")


def test_new_shares_join_inherited_ones_and_the_last_resets_the_gpu(go, new_rig, node):
    long, share = [sharing.time_slice("Long")], {"consumedCapacity": {"memory": "50Gi"}}
    old = go.prepare("gpu-0", config=long, shareID="share-1", **share)
    go.set_gpu("gpu-0", timeSlice="long")
    rig = new_rig(consumable_shares=Shares(by_memory=True))
    with pytest.raises(PluginError, match="left for a share"):
        rig.prepared("gpu-0", config=long, **sharing.share(memory="50Gi"))
    new = rig.prepared("gpu-0", config=long, **sharing.share(memory="10Gi"))
    rig.unprepare(old)
    assert mig.gpu(node)["timeSlice"] == "long"
    rig.unprepare(new)
    assert mig.gpu(node)["timeSlice"] == "default"


class TestMps:
    @pytest.fixture
    def claim(self, go):
        claim = go.prepare("gpu-0", config=[sharing.mps()])
        [group] = go.claims[claim.uid]["preparedDevices"]
        group["configState"] = {"mpsControlDaemonID": go.mps_folder(claim).name}
        go.save()
        go.set_gpu("gpu-0", computeMode="exclusiveProcess")
        return claim

    @pytest.fixture
    def daemon(self, go, claim):
        with listening(go.mps_folder(claim) / "pipe/control", socket.SOCK_SEQPACKET) as listener:
            yield listener

    def test_the_deployment_the_folder_and_the_mode_go(self, new_rig, node, claim, daemon):
        rig, deleted = new_rig(), []
        rig.delete_deployment = lambda name: (deleted.append(name), daemon.close())
        rig.unprepare(claim)
        assert deleted == [f"mps-control-daemon-{claim.uid}-0a1b2"]
        assert (traces(rig, claim), mig.gpu(node)["computeMode"]) == ([], "default")

    @pytest.mark.parametrize("refusal", [None, StatusError(403, "forbidden")])
    def test_the_gpu_stays_held_until_the_daemon_has_ended(self, new_rig, claim, daemon, refusal):
        def delete(name):
            if refusal:
                raise refusal

        rig = new_rig()
        rig.delete_deployment = delete
        with pytest.raises(PluginError, match=r"mps-control-daemon-.*takeover\.namespace"):
            rig.unprepare(claim, seconds=0.3)
        require_held(rig, "gpu-0", claim)
        daemon.close()
        rig.unprepare(claim)
        assert traces(rig, claim) == []

    def test_it_is_not_released_while_the_api_server_is_down(self, new_rig, claim):
        def delete(name):
            raise PassingError("unreachable")

        rig = new_rig()
        rig.delete_deployment = delete
        with pytest.raises(PluginError, match="unreachable"):
            rig.unprepare(claim, seconds=0.3)

    def test_a_repeat_joins_the_go_plugins_daemon(self, go, new_rig, claim, daemon):
        rig = new_rig()
        rig.allocate(claim, "gpu-0", config=[sharing.mps()])
        [grant] = rig.prepare(claim)
        assert rig.container(grant)[1]["/tmp/nvidia-mps"] == go.mps_folder(claim) / "pipe"
        daemon.close()
        with pytest.raises(PluginError, match="MPS daemon does not run"):
            rig.prepare(claim)

    @pytest.mark.parametrize("cause", ["half done", "reboot"])
    def test_a_daemon_that_no_pod_uses_is_swept(self, go, node, new_rig, claim, cause):
        go.leave_half_done(claim)
        if cause == "reboot":
            node.reboot()
        rig, deleted = new_rig(), []
        rig.delete_deployment = deleted.append
        rig.sweep()
        assert (len(deleted), traces(rig, claim)) == (1, [])
        assert mig.gpu(node)["computeMode"] == "default"


class TestMig:
    @pytest.fixture(autouse=True)
    def partition(self, node, uuids):
        node.mig(uuids["gpu-0"], "3g.40gb:4")

    @pytest.mark.parametrize("gates", [frozenset(), mig.DYNAMIC])
    def test_one_that_may_be_static_is_held_and_then_left(self, go, new_rig, node, gates):
        claim = go.prepare(PARTITION)
        rig = new_rig(feature_gates=gates)
        require_held(rig, PARTITION, claim)
        rig.unprepare(claim)
        assert mig.layout(node) == ("enabled", ("3g.40gb", 4, 1))

    @pytest.mark.parametrize(("by_parent", "told"), [(True, False), (False, True)])
    def test_a_dynamic_one_is_destroyed(self, go, new_rig, node, by_parent, told):
        claim = go.prepare(PARTITION, by_parent=by_parent)
        rig = new_rig(feature_gates=mig.DYNAMIC, inherit_dynamic_mig=told)
        require_held(rig, "gpu-0-mig-1g10gb-19-6", claim)
        require_held(rig, "gpu-0", claim)
        beside = rig.prepared("gpu-0-mig-1g10gb-19-0")
        rig.allocate(claim, PARTITION)
        rig.prepare(claim)
        rig.unprepare(claim)
        assert mig.layout(node) == ("enabled", ("1g.10gb", 0, 1))
        rig.unprepare(beside)
        assert mig.layout(node) == ("disabled",)

    def test_one_that_was_replaced_is_left(self, go, new_rig, node, uuids):
        claim = go.prepare(PARTITION)
        node.mig(uuids["gpu-0"], "3g.40gb:4")
        new_rig(inherit_dynamic_mig=True).unprepare(claim)
        assert mig.layout(node) == ("enabled", ("3g.40gb", 4, 1))

    def test_a_half_done_one_is_destroyed(self, go, new_rig, node):
        go.leave_half_done(go.prepare(PARTITION))
        new_rig(inherit_dynamic_mig=True).sweep()
        assert (mig.layout(node), go.listed()) == (("disabled",), set())

    def test_the_mode_goes_off_also_if_nvml_was_down_at_the_takeover(self, go, new_rig, node):
        claim = go.prepare(PARTITION, by_parent=True)
        node.fault("nvmlInit", error="DRIVER_NOT_LOADED")
        rig = new_rig()
        node.clear_faults()
        rig.unprepare(claim)
        assert mig.layout(node) == ("disabled",)

    @pytest.mark.parametrize("is_nvml_down", [False, True])
    def test_an_a100_stays_in_mig_mode(self, folder, new_rig, is_nvml_down):
        node = MockNode.create(folder / "ampere", {"a100-80gb": 1})
        node.mig(mig.gpu(node)["uuid"], "3g.40gb:4")
        claim = on(node, folder).prepare(PARTITION, by_parent=True)
        if is_nvml_down:
            node.fault("nvmlInit", error="DRIVER_NOT_LOADED")
        rig = new_rig(node)
        node.clear_faults()
        rig.unprepare(claim)
        assert mig.layout(node) == ("enabled",)


def test_a_half_done_claim_is_prepared_afresh(go, new_rig):
    go.leave_half_done(claim := go.prepare("gpu-0"))
    rig = new_rig()
    rig.allocate(claim, "gpu-0")
    assert len(rig.prepare(claim)[0].cdi_ids) == 2
    assert go.listed() == set()


def test_claims_are_inherited_while_nvml_is_down(go, node, new_rig):
    claim = go.prepare("gpu-0")
    node.fault("nvmlInitWithFlags", error="DRIVER_NOT_LOADED")
    rig = new_rig()
    node.clear_faults()
    require_held(rig, "gpu-0", claim)


def test_the_kubelet_supplies_the_name_and_keeps_the_sweep_away(go, folder, new_rig, monkeypatch):
    monkeypatch.setattr(sweep, "GRACE_SECONDS", 0)
    running, stale = go.prepare("gpu-0"), go.prepare("gpu-1")
    go_plugin.write_kubelet_state(folder, {running: ["pod-1"]})
    rig = new_rig()
    rig.sweep()
    assert (rig.ledger.claim(running.uid), go.listed()) == (running, {running.uid})
    assert traces(rig, stale) == []


def test_a_damaged_record_is_inherited_again(go, new_rig, node):
    claim = go.prepare("gpu-0", config=[sharing.time_slice("Long")])
    go.set_gpu("gpu-0", timeSlice="long")
    rig = new_rig()
    rig.record_file(claim).write_text("{")
    rig.unprepare(claim)
    assert (traces(rig, claim), go.listed(), mig.gpu(node)["timeSlice"]) == ([], set(), "default")


@pytest.mark.parametrize("content", [b"", b"{", b"\xff", b"[]", b'{"v3": {}}', b"[" * 100_000])
def test_with_a_damaged_checkpoint_the_specs_tell_what_is_held(go, new_rig, content):
    claim = go.prepare("gpu-0")
    go.file.write_bytes(content)
    rig = new_rig()
    require_held(rig, "gpu-0", claim)
    rig.allocate(claim, "gpu-0")
    [grant] = rig.prepare(claim)
    assert (len(grant.cdi_ids), bool(rig.container(grant)[1])) == (1, True)
    rig.unprepare(claim)
    assert (traces(rig, claim), go.file.read_bytes()) == ([], content)


def test_names_in_the_checkpoint_never_become_paths(go, folder, new_rig):
    (victim := folder / "victim").mkdir()
    claim = go.prepare("gpu-0", applied={"mpsControlDaemonID": "../../../victim"})
    go.claims["../../x"] = go.claims[claim.uid]
    go.save()
    rig = new_rig()
    rig.unprepare(claim)
    assert (victim.exists(), rig.ledger.uids()) == (True, set())


class TestAfterTheGoPluginWasBack:
    LONG, SHORT = [sharing.time_slice("Long")], [sharing.time_slice("Short")]

    def slices(self, node):
        return [mig.gpu(node, name)["timeSlice"] for name in ("gpu-0", "gpu-1")]

    @pytest.mark.parametrize("was_inherited", [False, True])
    def test_a_claim_that_it_gave_another_gpu_holds_that_one(
        self, go, new_rig, node, was_inherited
    ):
        claim = go.prepare("gpu-0", config=self.LONG) if was_inherited else None
        rig = new_rig()
        claim = claim or rig.prepared("gpu-0", config=self.LONG)
        rig.stop()
        go.prepare("gpu-1", claim=claim, config=self.LONG)
        successor = go.prepare("gpu-0", config=self.SHORT)
        go.set_gpu("gpu-0", timeSlice="short")
        go.set_gpu("gpu-1", timeSlice="long")
        spec = go.spec_file(claim).read_bytes()
        rig.restart()
        rig.sweep()
        assert (self.slices(node), go.spec_file(claim).read_bytes()) == (["short", "long"], spec)
        require_held(rig, "gpu-1", claim)
        rig.unprepare(successor)
        rig.unprepare(rig.prepared("gpu-0"))
        rig.unprepare(claim)
        assert (self.slices(node), go.listed(), traces(rig, claim)) == (["default"] * 2, set(), [])

    def test_an_undo_of_the_outdated_record_that_fails_is_retried(self, go, rig, node):
        claim = rig.prepared("gpu-0", config=self.LONG)
        go.prepare("gpu-1", claim=claim)
        node.fault("nvidia-smi", error="UNKNOWN")
        rig.restart()
        rig.sweep()
        require_held(rig, "gpu-0", claim)
        node.clear_faults()
        rig.sweep()
        assert (self.slices(node)[0], rig.ledger.uids()) == ("default", {claim.uid})

    def test_what_both_made_for_one_claim_goes_with_it(self, go, rig, node):
        go.set_gpu("gpu-0", timeSlice="medium")
        claim = rig.prepared("gpu-0", config=self.LONG)
        go.prepare("gpu-0", claim=claim, config=self.LONG)
        rig.restart()
        assert self.slices(node)[0] == "long"
        rig.unprepare(claim)
        assert (self.slices(node)[0], go.listed(), traces(rig, claim)) == ("medium", set(), [])
