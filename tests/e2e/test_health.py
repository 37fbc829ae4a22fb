import time

import pytest

from gpu_dra.claims import sweep
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from tests.e2e import cluster
from tests.e2e.cluster import by_uuid


def is_withheld(api, gpu):
    """By a taint, or by its absence where the cluster has no taints."""
    device = cluster.published(api).get(f"gpu-{gpu['minor']}")
    return device is None or "taints" in device


def run_on(space, name, gpu, **fields):
    space.claim(name, by_uuid(gpu, **fields))
    # Kubelet 1.34 shows health only if the pod calls the claim by the claim's own name.
    space.wait_running(space.pod(name, name, alias=name))
    return name


def test_an_xid_reaches_the_pod_and_the_scheduler_and_a_reset_heals_it(space, plugin, node, api):
    gpu, other = node.show()["gpus"][:2]
    victim, bystander = run_on(space, "victim", gpu), run_on(space, "bystander", other)
    wait_for(lambda: space.health(victim) == ["Healthy"], "the first report")

    start = time.monotonic()
    node.xid(gpu["uuid"], 119)
    wait_for(lambda: is_withheld(api, gpu) and space.health(victim) == ["Unhealthy"], "the fault")
    assert time.monotonic() - start < 2
    [taint] = cluster.published(api)[f"gpu-{gpu['minor']}"]["taints"]
    assert [taint[k] for k in ("key", "value", "effect")] == [
        "gpu.nvidia.com/xid",
        "119",
        "NoSchedule",
    ]
    assert space.health(bystander) == ["Healthy"]
    wait_for(lambda: "XID 119" in cluster.kubectl("describe", "node"), "the node's event")

    plugin.stop()
    plugin.start()
    cluster.wait_registered(plugin)
    # A new pod gets its status from the new plugin's reports alone.
    tolerant = {"adminAccess": True, "tolerations": [{"operator": "Exists"}]}
    doctor = run_on(space, "doctor", gpu, **tolerant)
    wait_for(lambda: space.health(doctor) == ["Unhealthy"], "the new plugin's report")
    assert space.minors(doctor) == [gpu["minor"]]
    assert space.health(victim) == ["Unhealthy"]
    assert space.status(victim)["phase"] == "Running"
    assert cluster.published(api)[f"gpu-{gpu['minor']}"]["taints"] == [taint]

    space.delete(victim, doctor)
    pods = [space.pod(f"pod-{n}") for n in range(6)]
    space.wait_running(*pods)
    assert [gpu["minor"]] not in [space.minors(pod) for pod in pods]
    space.wait_unschedulable(space.pod("eighth"))

    node.reset(gpu["uuid"])
    space.wait_running("eighth", seconds=20)
    assert space.minors("eighth") == [gpu["minor"]]


@pytest.mark.any_gates
def test_a_faulty_gpu_gets_no_pod_until_it_is_reset_whatever_the_gates(space, plugin, node, api):
    lost, sick = node.show()["gpus"][:2]
    node.lose(lost["uuid"])
    node.xid(sick["uuid"], 95)
    wait_for(lambda: is_withheld(api, lost) and is_withheld(api, sick), "the withdrawal")
    plugin.stop()
    plugin.start()
    cluster.wait_registered(plugin)
    assert len([d for d in cluster.published(api).values() if "taints" not in d]) == 6

    for name, gpu in {"lost": lost, "sick": sick}.items():
        space.claim(name, by_uuid(gpu))
        space.wait_unschedulable(space.pod(name, name))
    for gpu in (lost, sick):
        node.reset(gpu["uuid"])
    space.wait_running("lost", "sick")


@pytest.mark.parametrize("plugin", [["--evict-on-fault"]], indirect=True)
def test_the_pod_on_a_faulty_gpu_is_evicted_if_the_operator_asks(space, node):
    gpu, other = node.show()["gpus"][:2]
    run_on(space, "victim", gpu), run_on(space, "bystander", other)
    node.xid(gpu["uuid"], 119)
    wait_for(lambda: len(space.items(space.pods)) == 1, "the eviction")
    assert space.status("bystander")["phase"] == "Running"


def test_a_deleted_claim_is_kept_while_the_kubelet_may_still_run_its_container(space, plugin):
    space.wait_running(space.pod("pod"))
    files = cluster.claim_files()
    cluster.control("stop", "kubelet")
    try:
        cluster.kubectl("delete", "pod", "pod", "-n", space.name, "--force")
        space.empty()
        plugin.stop()
        plugin.start()
        enough = sweep.GRACE_SECONDS + 2 * sweep.SWEEP_SECONDS
        with pytest.raises(PluginError, match="in vain"):
            wait_for(lambda: cluster.claim_files() != files, "a release", enough)
    finally:
        cluster.control("start", "kubelet")
    wait_for(lambda: not cluster.claim_files(), "the kubelet's unprepare", 150)
