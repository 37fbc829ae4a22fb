import pytest

from gpu_dra.deadline import Deadline
from gpu_dra.devices import exclusion, lane, offer
from gpu_dra.devices import inventory as inventory_module
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from tests.rig import inventory_of

OTHERS = ["gpu-0", "gpu-2", "gpu-3"]


def usable(inventory):
    inventory.scan()
    return [device.name for device in offer.devices(inventory.snapshot) if not device.taints]


@pytest.mark.parametrize(
    "function", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetName", "nvmlDeviceGetMigMode"]
)
@pytest.mark.parametrize("at_start", [True, False])
def test_a_fault_on_one_gpu_costs_that_gpu_only_and_only_while_it_lasts(
    node, uuids, function, at_start
):
    inventory = None if at_start else inventory_of(node)
    node.fault(function, error="UNKNOWN", gpu=uuids["gpu-1"])
    inventory = inventory or inventory_of(node)
    assert usable(inventory) == OTHERS
    node.clear_faults()
    assert len(usable(inventory)) == 4


def test_a_lost_gpu_keeps_its_name_and_gets_a_taint(rig, node, uuids):
    node.lose(uuids["gpu-1"])
    assert rig.inventory.scan()
    lost = offer.devices(rig.inventory.snapshot)[1]
    assert lost.attributes["uuid"] == {"string": uuids["gpu-1"]}
    assert lost.taints == (offer.Taint("gpu.nvidia.com/gpu-lost", "NoSchedule"),)
    assert not rig.inventory.scan()


@pytest.mark.parametrize("function", ["nvmlDeviceGetName", "nvmlDeviceGetCount"])
def test_a_busy_moment_withdraws_nothing(rig, node, function):
    node.fault(function, error="TIMEOUT", times=1)
    assert not rig.inventory.scan()


def test_a_gpu_that_hangs_holds_up_no_scan_and_is_withdrawn(rig, node, uuids, monkeypatch):
    monkeypatch.setattr(inventory_module, "PATIENCE_SECONDS", 0.2)
    node.fault("nvmlDeviceGetName", delay=600, gpu=uuids["gpu-1"])
    assert len(usable(rig.inventory)) == 4

    monkeypatch.setattr(lane, "HANG_SECONDS", 0.1)
    assert usable(rig.inventory) == OTHERS
    with pytest.raises(PluginError, match=r"gpu-1 .* NVML has not answered"):
        rig.prepare(rig.claim("gpu-1"))

    node.clear_faults()
    wait_for(lambda: len(usable(rig.inventory)) == 4, "the GPU's return")


def test_a_gpu_in_mig_mode_is_not_offered_or_prepared_whole(rig, node, uuids):
    node.set_mig_mode(uuids["gpu-1"], True)
    with pytest.raises(PluginError, match="in MIG mode"):
        rig.prepare(rig.claim("gpu-1"))
    assert usable(rig.inventory) == OTHERS
    assert len(rig.inventory.snapshot.gpus) == 3


@pytest.mark.parametrize(
    "spelling",
    ["{uuid}", " {UUID} ,", "0000:18:00.0", "00000000:18:00.0", "18:00.0", "0000:ff:00.0\n18:00.0"],
)
def test_an_excluded_gpu_is_not_offered(node, uuids, spelling):
    text = spelling.format(uuid=uuids["gpu-1"], UUID=uuids["gpu-1"].upper())
    inventory = inventory_of(node, exclusion.parse(text))
    assert usable(inventory) == OTHERS
    with pytest.raises(PluginError, match="gpu-1: --exclude-gpus names it"):
        inventory.snapshot.gpu("gpu-1")


def test_an_exclusion_that_matches_nothing_is_reported(node, caplog):
    inventory_of(node, exclusion.parse("ff:00.0,18:00.0"))
    assert caplog.records[-1].fields == {"gpus": "0000:ff:00.0"}


def test_without_a_driver_nothing_is_offered_until_it_appears(node):
    hidden = node.driver_root.rename(node.folder / "hidden")
    inventory = inventory_of(node)
    assert usable(inventory) == []
    with pytest.raises(PluginError, match=r"tried /, /usr/lib64.*NVIDIA_DRIVER_ROOT"):
        inventory.snapshot.gpu("gpu-0")
    hidden.rename(node.driver_root)
    assert len(usable(inventory)) == 4


def test_a_passing_nvml_error_is_waited_out_and_a_lasting_one_is_not(rig, node):
    gpu = rig.inventory.snapshot.gpu("gpu-0")
    node.fault("nvmlDeviceGetMemoryInfo", error="NOT_READY", times=2)
    rig.inventory.check(gpu, Deadline.after(20))
    node.fault("nvmlDeviceGetMemoryInfo", error="UNKNOWN", times=1)
    with pytest.raises(PluginError, match="nvmlDeviceGetMemoryInfo failed with UNKNOWN"):
        rig.inventory.check(gpu, Deadline.after(20))
