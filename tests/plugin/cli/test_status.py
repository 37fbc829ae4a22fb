import json

import pytest
from click.testing import CliRunner

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cli.main import main
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from tests import go_plugin, mig, sharing
from tests.rig import NODE_NAME


@pytest.fixture
def status(folder, node):
    def run(*flags):
        places = ("--kubelet-plugins-directory-path", folder / "plugins", "--mock", node.folder)
        arguments = ["status", *places, "--host-root", folder / "host", *flags]
        outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        return json.loads(outcome.output) if flags else outcome.output

    return run


def devices(status):
    return {device["name"]: device for device in status("--json")["devices"]}


def test_the_table_has_health_partitions_sharing_claims_and_pods(
    new_rig, node, uuids, folder, status, supervisor
):
    node.mig(uuids["gpu-3"], "3g.40gb:0")
    go = go_plugin.GoPlugin(node, folder / "plugins/gpu.nvidia.com", folder / "cdi", NODE_NAME)
    inherited = go.prepare("gpu-0", config=[sharing.time_slice("Long")])
    go_plugin.write_kubelet_state(folder, {inherited: ["uid-1", "uid-2"]})
    (folder / "host/var/log/pods/team_trainer_uid-1").mkdir(parents=True)
    rig = new_rig(feature_gates=mig.DYNAMIC, consumable_shares=Shares(by_memory=True))
    rig.prepared("gpu-0", admin_access=True)
    rig.prepared("gpu-1", config=[sharing.mps()], **sharing.share(memory="16Gi"))
    rig.prepared("gpu-3-mig-1g10gb-19-6")
    node.xid(uuids["gpu-2"], 79)
    wait_for(lambda: "gpu-2" in rig.scan().faults, "the fault")
    rig.stop()
    files = rig.files()

    model = "NVIDIA H100 80GB HBM3"
    lines = [" ".join(line.split()) for line in status().splitlines()]
    assert lines[:8] == [
        "DEVICE MODEL HEALTH SHARING CLAIM PODS",
        f"gpu-0 {model} healthy time slice Long team/go-0 (inherited) trainer,uid-2",
        f"gpu-0 {model} healthy admin access team/claim-0 -",
        f"gpu-1 {model} healthy MPS, share memory=16Gi team/claim-1 -",
        f"gpu-2 {model} unhealthy - - -",
        f"gpu-3 {model} healthy - - -",
        "gpu-3-mig-3g40gb-9-0 3g.40gb healthy - - -",
        "gpu-3-mig-1g10gb-19-6 1g.10gb healthy - team/claim-2 -",
    ]
    assert lines[8].startswith("gpu-2: XID 79")
    assert lines[-1].startswith("The plugin is not running")
    assert rig.files() == files


def test_the_json_of_a_running_plugin(plugin, kubelet, server, uuids, status):
    claim = server.allocate("training", "gpu-1")
    stored = server.store.get("/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/training")
    stored["status"]["reservedFor"] = [{"resource": "pods", "name": "trainer", "uid": "uid-1"}]
    kubelet.prepare(claim)
    found = status("--json")
    assert (found["plugin"], found["problems"]) == ("running", [])
    assert found["devices"][1] == {
        "name": "gpu-1",
        "type": "gpu",
        "gpuUuid": uuids["gpu-1"],
        "profile": None,
        "productName": "NVIDIA H100 80GB HBM3",
        "health": "healthy",
        "reason": None,
        "claims": [
            {"namespace": "default", "name": "training", "uid": claim.uid, "state": "prepared"}
            | {"pods": ["trainer"], "adminAccess": False, "inherited": False}
            | {"sharing": None, "share": None}
        ],
    }


def test_stuck_and_damaged_claims_still_show(rig, node, status):
    stuck = rig.prepared("gpu-0", config=[sharing.time_slice("Long")])
    damaged = rig.prepared("gpu-1")
    node.fault("nvidia-smi", error="UNKNOWN")
    with pytest.raises(PluginError):
        rig.unprepare(stuck)
    rig.record_file(damaged).write_text("{")
    found = devices(status)
    assert [(c["uid"], c["state"]) for n in ("gpu-0", "gpu-1") for c in found[n]["claims"]] == [
        (stuck.uid, "unfinished"),
        (damaged.uid, "prepared"),
    ]


def test_a_driver_that_does_not_work_makes_health_unknown(rig, node, status):
    node.fault("nvmlInitWithFlags", error="DRIVER_NOT_LOADED")
    rig.restart()
    assert {device["health"] for device in devices(status).values()} == {"unknown"}
    assert "NVML does not work" in status()


def test_gpus_that_are_not_offered_say_why(new_rig, uuids, folder, status):
    new_rig(exclude_gpus=frozenset({uuids["gpu-0"]}))
    with go_plugin.listening(folder / "device-plugins/nvidia-gpu.sock"):
        found = devices(status)
    assert "--exclude-gpus" in found["gpu-0"]["reason"]
    assert "device plugin" in found["gpu-1"]["reason"]


def test_names_stay_text(rig, status):
    rig.allocate(claim := ClaimRef("uid", "[red]", "a\x1b[2J\nb"), "gpu-0")
    rig.prepare(claim)
    assert r"[red]/a\x1b[2J\nb" in status()


def test_a_folder_without_state_is_named_and_not_created(folder):
    outcome = CliRunner().invoke(main, ["status", "--kubelet-plugins-directory-path", str(folder)])
    assert (outcome.exit_code, list(folder.iterdir())) == (1, [])
    assert "no plugin has run" in outcome.output
