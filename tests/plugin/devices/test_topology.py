import collections
import itertools

import msgspec
import pytest

from gpu_dra.cluster import pool
from gpu_dra.devices import offer
from gpu_dra.devices.scan import topology
from gpu_dra.devices.shares import Shares
from gpu_dra.mock import MockNode, slice_rules
from gpu_dra.mock.plugin import wait_for
from tests import mig

ROOT, NUMA = "resource.kubernetes.io/pcieRoot", "resource.kubernetes.io/numaNode"
OWN = ("pcieSwitch", "nvlinkGroup", "nvlinkClique")


@pytest.fixture
def board(folder):
    return lambda name: MockNode.create(folder / name, board=name)


def values(rig):
    rig.scan()
    return {
        device.name: {name: next(iter(value.values())) for name, value in device.attributes.items()}
        for device in rig.offered()
    }


def groups(rig, attribute):
    """Of the GPUs' buses."""
    found = collections.defaultdict(list)
    for device in values(rig).values():
        if attribute in device:
            found[device[attribute]].append(device["resource.kubernetes.io/pciBusID"][5:7])
    return sorted(" ".join(sorted(buses)) for buses in found.values())


def test_bridged_pairs(board, new_rig):
    rig = new_rig(board("bridged-pairs"))
    assert groups(rig, "nvlinkGroup") == ["13 23", "14 24", "93 a4", "94 a3"]
    assert groups(rig, "pcieSwitch") == ["13 14", "23 24", "93 94", "a3 a4"]
    assert groups(rig, ROOT) == groups(rig, NUMA) == ["13 14 23 24", "93 94 a3 a4"]
    assert groups(rig, "nvlinkClique") == []


def test_an_nvswitch_board_is_one_group_and_no_clique(board, new_rig):
    rig = new_rig(board("nvswitch"))
    assert groups(rig, "nvlinkGroup") == ["13 14 43 44 93 94 c3 c4"]
    assert groups(rig, "nvlinkClique") == []


@pytest.mark.parametrize("is_old_driver", [False, True])
def test_a_tray_is_in_a_clique_and_has_no_switch(board, new_rig, is_old_driver):
    node = board("gb200-tray")
    if is_old_driver:
        node.fault("nvmlDeviceGetGpuFabricInfoV", error="FUNCTION_NOT_FOUND")
    found = {tuple(map(device.get, OWN)) for device in values(new_rig(node)).values()}
    assert found == {(None, "0008:01:00.0", "5f0c9a3e-7b21-4d68-9e14-c2a8b6d0f473.32766")}


def test_what_is_unknown_is_left_out(rig):
    assert [groups(rig, attribute) for attribute in OWN] == [[], [], []]


def test_in_a_mesh_each_group_has_only_direct_peers():
    quads = [*itertools.combinations("abcd", 2), *itertools.combinations("efgh", 2)]
    found = topology.groups(frozenset([*quads, *zip("abcd", "efgh", strict=True), ("a", "z")]))
    assert found == dict.fromkeys("abcd", "a") | dict.fromkeys("efgh", "e")


def test_values_outlast_restarts_and_the_first_gpu_of_a_group(board, new_rig):
    rig = new_rig(node := board("nvswitch"), feature_gates=frozenset({"PassthroughSupport"}))
    before = values(rig)
    rig.stop()
    node.reboot()
    rig.restart()
    assert values(rig) == before
    rig.prepared("gpu-vfio-0")
    node.lose(node.show()["gpus"][1]["uuid"])
    rig.restart()
    del before["gpu-2"]
    assert values(rig) == before


def test_partitions_and_functions_inherit_them(board, new_rig):
    node = board("bridged-pairs")
    node.mig(node.show()["gpus"][1]["uuid"], "3g.40gb")
    found = values(new_rig(node, feature_gates=mig.DYNAMIC | {"PassthroughSupport"}))
    by_gpu = {(d["resource.kubernetes.io/pciBusID"], *map(d.get, OWN)) for d in found.values()}
    assert {device["type"] for device in found.values()} == {"gpu", "mig", "vfio"}
    assert len(by_gpu) == 8


@pytest.mark.parametrize("fault", [{"error": "UNKNOWN"}, {"error": "NOT_SUPPORTED"}, {"delay": 60}])
def test_peers_that_do_not_answer_cost_no_gpu_and_are_asked_again(
    board, new_rig, fault, monkeypatch
):
    monkeypatch.setattr(topology, "RECHECK_SECONDS", 0)
    node = board("bridged-pairs")
    node.fault("nvmlDeviceGetP2PStatus", **fault)
    rig = new_rig(node)
    assert (len(rig.usable()), groups(rig, "nvlinkGroup")) == (8, [])
    rig.prepared("gpu-0")
    node.clear_faults()
    wait_for(lambda: len(groups(rig, "nvlinkGroup")) == 4, "the groups")


def test_the_largest_device_stays_within_the_limit(board, new_rig):
    node = board("gb200-tray")
    node.mig(node.show()["gpus"][0]["uuid"], "7g.186gb")
    link = node.folder / "sys/bus/pci/devices/0008:01:00.0"
    behind_switch = link.resolve().parent / "0008:02:00.0/0008:03:00.0/0008:01:00.0"
    behind_switch.parent.mkdir(parents=True)
    link.resolve().rename(behind_switch)
    link.unlink()
    link.symlink_to(behind_switch)
    devices = new_rig(node, consumable_shares=Shares(count=4)).offered()
    assert max(len(device.attributes) + len(device.capacity) for device in devices) == 32


@pytest.mark.parametrize("minor_version", [34, 35])
@pytest.mark.parametrize("count", [8, 40])
def test_gpus_with_functions_share_slices_that_the_api_server_takes(
    folder, new_rig, count, minor_version
):
    """A slice for each GPU would crash the 1.34 scheduler on a request for three."""
    node = MockNode.create(folder / "many", {"l40s": count})
    offered = new_rig(node, feature_gates=frozenset({"PassthroughSupport"})).core.offer(
        offer.Kept()
    )
    owner = pool.Owner("v1", "Node", "node", "uid")
    slices = pool.slices(owner, offered, 1, counters_apart=minor_version > 34)
    specs = [msgspec.json.decode(msgspec.json.encode(found.spec)) for found in slices]
    for spec in specs:
        slice_rules.admit(spec, set())
        assert list(slice_rules.problems(spec, minor_version)) == []
    sizes = [len(spec["devices"]) for spec in specs if spec["devices"]]
    assert sizes == ([16] if count == 8 else [64, 16])
