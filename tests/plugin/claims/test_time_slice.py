import contextlib
import subprocess
import threading

import pytest

from gpu_dra.claims.features import time_slice as step
from gpu_dra.devices import smi
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError
from tests import mig
from tests.sharing import entry, mps, share, time_slice

LONG = [time_slice("Long")]


def settings(node):
    gpu = mig.gpu(node)
    return gpu["timeSlice"], gpu["computeMode"]


def by_hand(node, *arguments):
    command = [node.driver_root / "usr/bin/nvidia-smi", *arguments, "-i", mig.gpu(node)["uuid"]]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("config", [[], [entry()], [mps(kind="MigDeviceConfig")]])
def test_a_plain_claim_starts_no_process_and_sets_nothing(rig, node, monkeypatch, config):
    node.fault("nvmlDeviceSetComputeMode", error="NOT_SUPPORTED")
    by_hand(node, "-c", "EXCLUSIVE_PROCESS")
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process started"))
    rig.unprepare(rig.prepared("gpu-0", config=config))
    assert settings(node) == ("default", "exclusiveProcess")


def test_the_earlier_settings_come_back_also_after_a_restart_and_a_repeat(rig, node):
    by_hand(node, "compute-policy", "--set-timeslice=1")
    by_hand(node, "-c", "PROHIBITED")
    before, claim = rig.files(), rig.prepared("gpu-0", config=LONG)
    assert settings(node) == ("long", "default")

    by_hand(node, "compute-policy", "--set-timeslice=2")
    rig.restart()
    rig.prepare(claim)
    assert settings(node) == ("long", "default")
    rig.unprepare(claim)
    assert (settings(node), rig.files()) == (("short", "prohibited"), before)


def test_the_setting_lasts_until_the_last_share_leaves(new_rig, node):
    rig = new_rig(consumable_shares=Shares())
    first, second = (rig.prepared("gpu-0", config=LONG, **share()) for _ in range(2))
    rig.unprepare(first)
    assert settings(node)[0] == "long"
    rig.unprepare(second)
    assert settings(node)[0] == "default"


@pytest.mark.parametrize("config", [time_slice("Short"), mps()])
def test_admin_access_neither_changes_nor_resets_the_owners_settings(rig, node, config):
    rig.prepared("gpu-0", config=LONG)
    admin = rig.prepared("gpu-0", config=[config], admin_access=True)
    assert settings(node) == ("long", "default")
    rig.unprepare(admin)
    assert settings(node) == ("long", "default")


def test_time_slicing_does_nothing_to_a_partition(new_rig, node):
    node.fault("nvidia-smi", error="UNKNOWN")
    config = entry({"strategy": "TimeSlicing"}, kind="MigDeviceConfig")
    new_rig(feature_gates=mig.DYNAMIC).prepared("gpu-0-mig-7g80gb-0-0", config=[config])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"error": "NOT_SUPPORTED"}, "ended with status 3: Failed"),
        ({"error": "DIE"}, "was killed by signal 9"),
        ({"delay": 60}, "did not finish within 2.0 s"),
    ],
)
def test_a_program_that_fails_dies_or_hangs_fails_the_claim_and_leaves_nothing(
    rig, node, uuids, monkeypatch, fault, cause
):
    monkeypatch.setattr(smi, "SECONDS", 2)
    by_hand(node, "-c", "EXCLUSIVE_PROCESS")
    before = node.show(), rig.files()
    node.fault("nvidia-smi", gpu=uuids["gpu-0"], **fault)
    with pytest.raises(PluginError, match=f"time slice of {uuids['gpu-0']}: nvidia-smi {cause}"):
        rig.prepared("gpu-1", "gpu-0", config=LONG)
    assert (node.show(), rig.files()) == before


def test_a_setting_that_cannot_be_restored_keeps_the_gpu_held_until_it_is(rig, node):
    claim = rig.prepared("gpu-0", config=LONG)
    node.fault("nvidia-smi", error="UNKNOWN")
    with pytest.raises(PluginError, match="status 255"):
        rig.unprepare(claim)
    with pytest.raises(PluginError, match="held by claim"):
        rig.prepared("gpu-0")
    node.clear_faults()
    rig.sweep()
    assert settings(node) == ("default", "default")


def test_a_slow_program_gets_the_time_to_restore_the_setting(rig, node):
    claim = rig.prepared("gpu-0", config=LONG)
    rig.ledger.mark_unfinished(claim.uid)
    node.fault("nvidia-smi", delay=0.3)
    with contextlib.suppress(PluginError):
        rig.unprepare(claim, seconds=0.2)
    assert settings(node)[0] == "default"


def test_the_gpus_of_one_claim_are_set_side_by_side(rig, monkeypatch):
    meeting, write = threading.Barrier(4), step.SetTimeSlice.write
    monkeypatch.setattr(step.SetTimeSlice, "write", lambda *a: (meeting.wait(20), write(*a)))
    rig.unprepare(rig.prepared("gpu-0", "gpu-1", "gpu-2", "gpu-3", config=LONG))
    assert not meeting.broken


def test_many_claims_run_the_program_beside_grpcs_threads(kubelet, server, node):
    claims = [server.allocate(f"claim-{n}", f"gpu-{n}", config=LONG) for n in range(4)]
    for call, interval in [(kubelet.prepare, "long"), (kubelet.unprepare, "default")] * 3:
        assert [result.error for result in call(*claims).values()] == [""] * 4
        assert {gpu["timeSlice"] for gpu in node.show()["gpus"]} == {interval}


def test_a_bad_config_fails_its_claim_alone(kubelet, server):
    bad, good = (
        server.allocate("bad", "gpu-0", config=[time_slice(3)]),
        server.allocate("good", "gpu-1"),
    )
    results = kubelet.prepare(bad, good)
    assert (
        "config[0].opaque.parameters.sharing.timeSlicingConfig.interval" in results[bad.uid].error
    )
    assert results[good.uid].devices
