"""Two real processes over the same folders."""

from concurrent import futures

import pytest

from gpu_dra.mock.plugin import wait_for
from tests import sharing
from tests.observe import probe, tainted


@pytest.fixture
def old(new_plugin, server):
    with new_plugin(pod_uid="old") as old:
        wait_for(server.slices, "the slice")
        yield old


def test_two_instances_share_the_claims_and_never_both_give_a_gpu(old, new_plugin, server):
    with new_plugin(pod_uid="new") as new, old.register() as first, new.register() as second:
        for turn in range(10):
            claims = [server.allocate(f"c-{turn}-{n}", "gpu-0") for n in range(2)]
            with futures.ThreadPoolExecutor() as threads:
                results = threads.map(lambda k, c: k.prepare(c)[c.uid], (first, second), claims)
            assert sorted(bool(result.devices) for result in results) == [False, True]
            first.unprepare(claims[1])
            second.unprepare(claims[0])
            assert [new.files_of(claim) for claim in claims] == [[], []]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_the_new_instance_is_ready_at_once_and_publishes_only_after_the_old_has_gone(
    old, new_plugin, server, node, uuids, ending
):
    flags = ("--exclude-gpus", uuids["gpu-3"], "--healthcheck-port", "0")
    with new_plugin(*flags, pod_uid="new") as new, new.register() as kubelet:
        wait_for(lambda: probe(new, "readiness"), "readiness")
        node.xid(uuids["gpu-0"], 200)
        wait_for(lambda: tainted(server), "the taint")
        [published] = server.slices()
        assert (len(published["spec"]["devices"]), published["spec"]["pool"]["generation"]) == (
            4,
            2,
        )
        assert old.sockets.exist()

        getattr(old.process, ending)()

        wait_for(lambda: len(server.slices()[0]["spec"]["devices"]) == 3, "the new slice")
        assert tainted(server) == {"gpu-0": published["spec"]["devices"][0]["taints"]}
        wait_for(lambda: not list(old.folder.rglob("*old*.sock")), "the old sockets to go")
        assert new.sockets.exist()
        assert kubelet.prepare() == {}
    assert [event["reason"] for event in server.events()] == ["GPUUnhealthy"]


def test_the_old_instance_stays_registered_until_its_calls_have_ended(
    old, new_plugin, server, node
):
    claim = server.allocate("slow", "gpu-0", config=[sharing.time_slice("Long")])
    node.fault("nvidia-smi", delay=30)
    with (
        new_plugin(pod_uid="new") as new,
        old.register() as kubelet,
        new.register(),
        futures.ThreadPoolExecutor() as threads,
    ):
        call = threads.submit(kubelet.prepare, claim)
        wait_for(lambda: old.files_of(claim), "the record")
        old.process.terminate()
        wait_for(lambda: not old.sockets.dra.exists(), "the end of new calls")
        assert old.sockets.registration.exists()
        node.clear_faults()
        assert call.result()[claim.uid].devices
        assert old.process.wait(30) == 0
