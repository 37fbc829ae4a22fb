import os

import pytest

from gpu_dra.mock.plugin import wait_for
from tests.e2e import cluster
from tests.e2e.cluster import by_uuid, request

LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"


@pytest.mark.any_gates
def test_eight_pods_get_one_gpu_each_and_a_ninth_waits_its_turn(space, node):
    pods = [space.pod(f"pod-{n}") for n in range(8)]
    space.wait_running(*pods)

    minors = {pod: space.minors(pod) for pod in pods}
    assert sorted(minors.values()) == [[minor] for minor in range(8)]
    uuids = {gpu["minor"]: gpu["uuid"] for gpu in node.show()["gpus"]}
    for pod, [minor] in minors.items():
        seen = space.run(
            pod,
            f"""stat -c '%n %F %t:%T' /dev/nvidia{minor} /dev/nvidiactl /dev/nvidia-uvm*
            cat {LIBRARIES}/libcuda.so.1 /usr/lib64/libcuda.so.1
            tr '\\0' '\\n' < /proc/1/environ | grep NVIDIA_VISIBLE_DEVICES
            nvidia-smi -L | grep -o 'GPU-[0-9a-f-]*'""",
        )
        assert seen.splitlines() == [
            f"/dev/nvidia{minor} character special file c3:{minor}",
            "/dev/nvidiactl character special file c3:ff",
            "/dev/nvidia-uvm character special file 1fd:0",
            "/dev/nvidia-uvm-tools character special file 1fd:1",
            "mock libcuda.so.580.105.08",
            "mock libcuda.so.580.105.08",
            "NVIDIA_VISIBLE_DEVICES=void",
            uuids[minor],
        ]

    ninth = space.pod("ninth")
    space.wait_unschedulable(ninth)
    space.delete(pods[3])
    space.wait_running(ninth)
    assert space.minors(ninth) == minors[pods[3]]


def test_the_example_lists_its_gpu(space):
    cluster.kubectl("apply", "-n", space.name, "-f", "deploy/examples/one-gpu.yaml")
    wait_for(lambda: space.status("one-gpu")["phase"] == "Succeeded", "the example", 60)
    [line] = cluster.kubectl("logs", "-n", space.name, "one-gpu").splitlines()
    assert line.startswith("GPU 0: NVIDIA ")


def test_two_containers_on_one_claim_see_the_same_gpu(space):
    pod = space.pod("pod", containers={"a": None, "b": None})
    space.wait_running(pod)
    [minor] = space.minors(pod, "a")
    assert space.minors(pod, "b") == [minor]


def test_a_claim_that_two_pods_share_stays_until_the_last_has_gone(space):
    space.claim("shared")
    first, second = space.pod("first", "shared"), space.pod("second", "shared")
    space.wait_running(first, second)
    [minor] = space.minors(first)
    files = cluster.claim_files()

    space.delete(first)

    assert space.minors(second) == [minor]
    assert cluster.claim_files() == files != []


def test_a_count_of_two_gives_two_gpus(space):
    space.claim("pair", request(count=2))
    space.wait_running(space.pod("pod", "pair"))
    assert len(space.minors("pod")) == 2


def test_a_cel_selector_picks_by_attributes_and_capacity(space, node):
    cel = (
        "device.attributes['gpu.nvidia.com'].architecture == 'Ada Lovelace' && "
        "device.attributes['gpu.nvidia.com'].driverVersion.isGreaterThan(semver('580.0.0')) && "
        "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('46068Mi')) == 0"
    )
    space.claim("l40s", request(cel=cel))
    space.wait_running(space.pod("pod", "l40s"))
    [minor] = space.minors("pod")
    assert [gpu["model"] for gpu in node.show()["gpus"] if gpu["minor"] == minor] == ["l40s"]
    assert len(space.run("pod", "ls /dev/dri").split()) == 2


def test_each_container_sees_only_its_own_request_or_subrequest(space, node):
    one, other = node.show()["gpus"][:2]
    alternatives = [
        {"name": "none", **request(cel="false")["exactly"]},
        {"name": "any", **by_uuid(other)["exactly"]},
    ]
    space.claim("both", by_uuid(one), {"name": "either", "firstAvailable": alternatives})
    space.wait_running(space.pod("pod", "both", {"a": "gpu", "b": "either"}))
    assert space.minors("pod", "a") == [one["minor"]]
    assert space.minors("pod", "b") == [other["minor"]]


def test_admin_access_comes_and_goes_beside_an_owner(space, node):
    gpu = node.show()["gpus"][0]
    space.claim("owner", by_uuid(gpu))
    space.wait_running(space.pod("owner", "owner"))
    owners_files = set(cluster.claim_files())

    space.claim("admin", by_uuid(gpu, adminAccess=True))
    space.wait_running(space.pod("admin", "admin"))
    assert space.minors("admin") == space.minors("owner") == [gpu["minor"]]

    space.delete("admin")
    assert set(cluster.claim_files()) == owners_files


def test_a_locked_down_container_gets_its_gpu(space):
    security = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    space.wait_running(space.pod("pod", securityContext=security))
    assert space.run("pod", f"cat {LIBRARIES}/libcuda.so; nvidia-smi -L").count("\n") == 2
