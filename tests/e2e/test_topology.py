import pytest

from gpu_dra.mock import MockNode
from tests.e2e import cluster
from tests.e2e.cluster import request

ROOT = "resource.kubernetes.io/pcieRoot"
IN_ONE_GROUP = [{"matchAttribute": "gpu.nvidia.com/nvlinkGroup"}]


@pytest.fixture
def node(tmp_path):
    return MockNode.create(tmp_path / "node", board="bridged-pairs")


def gpus_of(space, node, pod):
    return [gpu for gpu in node.show()["gpus"] if gpu["minor"] in space.minors(pod)]


@pytest.mark.any_gates
def test_two_gpus_of_one_group_are_always_a_bridged_pair_and_three_never_come(space, node):
    space.claim("three", request(count=3), constraints=IN_ONE_GROUP)
    space.wait_unschedulable(space.pod("three", "three"))
    space.wait_running(space.pod("single"))
    for name in ("pair-0", "pair-1", "pair-2", "pair-3"):
        space.claim(name, request(count=2), constraints=IN_ONE_GROUP)
    for name in ("pair-0", "pair-1", "pair-2"):
        space.wait_running(space.pod(name, name))
        one, other = gpus_of(space, node, name)
        assert one["nvlink"] == other["nvlink"]
    space.delete("single")
    space.wait_running(space.pod("pair-3", "pair-3"))
    assert len({gpu["nvlink"] for gpu in gpus_of(space, node, "pair-3")}) == 1
    assert space.status("three")["phase"] == "Pending"


def test_a_gpu_is_matched_with_another_drivers_device_by_its_pcie_root(space, node, api):
    """Only the allocation is looked at, as no plugin serves the other driver."""
    driver, node_name = "nic.example.com", "gpu-node"
    nic = {"name": "nic", "attributes": {ROOT: {"string": "pci0000:90"}}}
    pool = {"name": node_name, "generation": 0, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node_name, "pool": pool, "devices": [nic]}
    classes, selector = f"{cluster.RESOURCE_API}/deviceclasses", f"device.driver == '{driver}'"
    made = {cluster.SLICES: spec, classes: {"selectors": [{"cel": {"expression": selector}}]}}
    for path, body in made.items():
        api.request("POST", path, dict, body={"metadata": {"name": driver}, "spec": body})
    try:
        requests = request(count=2), request("nic", deviceClassName=driver)
        space.claim("both", *requests, constraints=[{"matchAttribute": ROOT}])
        space.pod("both", "both")
        allocation = cluster.wait_for(
            lambda: space.items(space.claims)[0].get("status", {}).get("allocation"), "it"
        )
        names = {result["device"] for result in allocation["devices"]["results"]}
        far = {f"gpu-{g['minor']}" for g in node.show()["gpus"] if g["pciAddress"] > "0000:90"}
        assert (len(names & far), names - far) == (2, {"nic"})
    finally:
        for path in made:
            api.request("DELETE", f"{path}/{driver}", dict)
