import json

import pytest

from gpu_dra.mock.plugin import MpsSupervisor, wait_for
from tests import mig, scenarios, sharing
from tests.e2e import cluster
from tests.e2e.cluster import by_uuid, request

ALL_GATES = ",".join(f"{gate}=true" for gate in scenarios.GATES)
METADATA = "/var/run/kubernetes.io/dra-device-attributes"


def with_flags(*flags):
    return pytest.mark.parametrize("plugin", [flags], indirect=True)


def at(gpu, kind, **fields):
    address = f"device.attributes['resource.kubernetes.io'].pciBusID == '{gpu['pciAddress']}'"
    return request(cel=address, deviceClassName=kind, **fields)


@pytest.mark.any_gates
@with_flags("--feature-gates=PassthroughSupport=true,DynamicMIG=true")
def test_a_vfio_pod_has_its_group_alone_and_afterwards_an_ordinary_pod_gets_the_gpu(
    space, node, api
):
    gpu = node.show()["gpus"][0]
    space.claim("vm", at(gpu, "vfio.gpu.nvidia.com"))
    space.wait_running(space.pod("vm", "vm"))
    driver_files = "find /dev /usr /etc | grep -i 'nvidia\\|cuda' || :"
    seen = space.run("vm", f"stat -c '%n %F' /dev/vfio/*; {driver_files}")
    assert seen.splitlines() == ["/dev/vfio/10 character special file"]

    wait_for(lambda: f"gpu-{gpu['minor']}" not in cluster.published(api), "the new slices")
    for name, kind in (("whole", "gpu.nvidia.com"), ("part", "mig.nvidia.com")):
        space.claim(name, at(gpu, kind))
        space.wait_unschedulable(space.pod(name, name))
    assert not any("taints" in device for device in cluster.published(api).values())
    space.delete("part")
    space.delete("vm")
    space.wait_running("whole")
    assert (space.minors("whole"), node.show()["gpus"][0]) == ([gpu["minor"]], gpu)


@with_flags("--feature-gates=PassthroughSupport=true")
def test_the_scheduler_never_gives_out_two_forms_of_one_gpu(space, node):
    space.claim("three", request(count=3))
    for number in range(6):
        space.claim(f"vm-{number}", request(deviceClassName="vfio.gpu.nvidia.com"))
    pods = [space.pod(name, name) for name in ("three", *(f"vm-{n}" for n in range(6)))]

    def running():
        return [pod for pod in pods if space.status(pod)["phase"] == "Running"]

    wait_for(lambda: len(running()) == 6, "eight GPUs to be in use", 50)
    [waiting] = set(pods) - set(running())
    space.wait_unschedulable(waiting)
    assert space.events("FailedPrepareDynamicResources") == []
    space.delete(waiting)


@with_flags(f"--feature-gates={ALL_GATES}", "--consumable-shares=memory")
def test_one_node_runs_passthrough_dynamic_mig_mps_shares_and_health_at_once(space, node, api):
    passed, parted, served, shared, sick = node.show()["gpus"][:5]
    before, share = node.show(), {"requests": {"memory": "10Gi"}}
    space.claim("vm", at(passed, "vfio.gpu.nvidia.com"))
    space.claim("part", at(parted, "mig.nvidia.com"))
    space.claim("mps", by_uuid(served), config=[sharing.mps()])
    for name in ("share-a", "share-b"):
        space.claim(name, by_uuid(shared, capacity=share))
    with MpsSupervisor(cluster.KUBELET_ROOT, "--mock", str(node.folder)):
        pods = [space.pod(name, name) for name in ("vm", "part", "mps", "share-a", "share-b")]
        space.wait_running(*pods, seconds=50)
        node.xid(sick["uuid"], 48)
        wait_for(lambda: "taints" in cluster.published(api)[f"gpu-{sick['minor']}"], "the taint")
        tainted = [device for device in cluster.published(api).values() if "taints" in device]
        addresses = {d["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for d in tainted}
        assert addresses == {sick["pciAddress"]}
        now = node.show()["gpus"]
        assert (now[0]["driver"], len(now[1]["instances"])) == ("vfio-pci", 1)
        assert mig.gpu(node, f"gpu-{served['minor']}")["computeMode"] == "exclusiveProcess"
        space.delete(*pods)
    assert node.show()["gpus"][:4] == before["gpus"][:4]


@pytest.mark.any_gates
@with_flags("--feature-gates=DeviceMetadata=true")
def test_a_pod_reads_its_attributes_for_a_named_claim_and_for_one_from_a_template(space, api):
    locked_down = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    space.wait_running(space.pod("named", securityContext=locked_down))
    cluster.kubectl("apply", "-n", space.name, "-f", "deploy/examples/metadata.yaml")
    wait_for(lambda: space.status("metadata")["phase"] == "Succeeded", "the example", 60)
    file = f"{METADATA}/resourceclaims/named/gpu/gpu.nvidia.com-metadata.json"
    texts = space.run("named", f"cat {file}"), cluster.kubectl("logs", "-n", space.name, "metadata")
    named, templated = map(json.loads, texts)
    assert (named.get("podClaimName"), templated["podClaimName"]) == (None, "gpu")
    for document in (named, templated):
        [device] = document["requests"][0]["devices"]
        assert device["attributes"] == cluster.published(api)[device["name"]]["attributes"]
