import time

from gpu_dra.mock.plugin import wait_for
from tests.e2e import cluster


def slices(api):
    return api.request("GET", cluster.SLICES, dict)["items"]


def restarts(space, pod):
    return space.status(pod)["containerStatuses"][0]["restartCount"]


def test_a_plugin_restart_keeps_pods_claims_and_slices(space, plugin, api):
    space.wait_running(space.pod("old"))
    minors, before = space.minors("old"), slices(api)

    assert plugin.stop() == 0
    # With no plugin running, a restarted container must find its specs again.
    space.end_container("old")
    wait_for(lambda: restarts(space, "old") == 1, "the container's restart")
    plugin.start()
    cluster.wait_registered(plugin)

    space.wait_running(space.pod("new"))
    assert space.minors("old") == minors != space.minors("new")
    assert slices(api) == before


def test_a_kubelet_restart_keeps_pods_and_brings_the_slices_back(space, plugin, api):
    space.claim("shared")
    space.wait_running(space.pod("old", "shared"))
    [wiped] = slices(api)

    cluster.control("restart", "kubelet")

    cluster.wait_registered(plugin, times=2)
    wait_for(
        lambda: [s for s in slices(api) if s["metadata"]["uid"] != wiped["metadata"]["uid"]],
        "a new slice",
    )
    # The new kubelet prepares the shared claim a second time.
    space.wait_running(space.pod("joiner", "shared"), space.pod("new"))
    assert space.minors("old") == space.minors("joiner") != space.minors("new")
    assert restarts(space, "old") == 0


def test_a_deleted_slice_is_back_within_two_seconds(plugin, api):
    for _ in range(3):
        [deleted] = slices(api)
        start = time.monotonic()
        api.request("DELETE", f"{cluster.SLICES}/{deleted['metadata']['name']}", dict)
        [back] = wait_for(lambda: slices(api), "the slice")
        assert time.monotonic() - start < 2
        assert back["spec"]["devices"] == deleted["spec"]["devices"]


def test_a_change_during_an_api_outage_is_published_afterwards(space, plugin, node, api):
    gpu = node.show()["gpus"][0]
    cluster.control("stop", "apiserver")
    try:
        node.mig(gpu["uuid"])
        wait_for(lambda: "cannot publish" in plugin.log(), "a failed attempt")
    finally:
        cluster.control("start", "apiserver")
    wait_for(lambda: len(cluster.published(api)) == 7, "the new slice")
    assert f"gpu-{gpu['minor']}" not in cluster.published(api)
    # This pod, and its clean-up, also wait out the back-off of the cluster's own components.
    space.wait_running(space.pod("pod"), seconds=120)
