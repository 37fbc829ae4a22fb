"""The real process, called over its sockets."""

import threading
from concurrent import futures

import grpc
import pytest
from msgspec.structs import replace

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.errors import PluginError
from gpu_dra.kubelet.wire import dra_pb2, registration_pb2
from gpu_dra.mock.kubelet import dial, handshake
from gpu_dra.mock.plugin import wait_for


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def test_the_wire_names_and_numbers_are_the_kubelets(plugin, kubelet):
    with dial(plugin.sockets.registration) as channel:
        info = channel.unary_unary("/pluginregistration.Registration/GetInfo")(b"")
    head = ["DRAPlugin", "gpu.nvidia.com", str(plugin.state_folder / "dra.sock")]
    versions = ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"]
    fields = [*enumerate(head, 1), *((4, version) for version in versions)]
    assert info == b"".join(field(number, text.encode()) for number, text in fields)
    method = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources"
    answer = kubelet.channel.unary_unary(method)(field(1, field(2, b"unknown")))
    assert answer == field(1, field(1, b"unknown") + field(2, b""))
    assert registration_pb2.RegistrationStatus.FromString(b"\x08\x01").plugin_registered


def test_each_claim_of_a_call_gets_its_own_result(plugin, kubelet, server):
    good = server.allocate("good", {"device": "gpu-0", "request": "main/sub"})
    bad = {
        "was not found": ClaimRef("uid-1", "default", "missing"),
        "not allocated": server.allocate("pending"),
        "was replaced": replace(server.allocate("new", "gpu-1"), uid="uid-2"),
        "gpu-9 is not among": server.allocate("unknown", "gpu-9"),
        "makes no sense": server.allocate("garbled", {"device": 7}),
        "not a UID": ClaimRef("../x", "default", "good"),
    }

    results = kubelet.prepare(good, *bad.values())

    ids = [f"k8s.gpu.nvidia.com/claim={good.uid}-gpu-0", "k8s.gpu.nvidia.com/driver=files"]
    device = dra_pb2.Device(
        request_names=["main"], pool_name="test-node", device_name="gpu-0", cdi_device_ids=ids
    )
    assert results.pop(good.uid) == dra_pb2.NodePrepareResourceResponse(devices=[device])
    assert len(results) == len(bad)
    for cause, claim in bad.items():
        assert results[claim.uid].error.startswith(f"cannot prepare claim {claim}: ")
        assert cause in results[claim.uid].error
        assert plugin.files_of(claim) == []
    assert kubelet.prepare() == {}


def test_a_spec_that_cannot_be_unlinked_fails_that_claims_unprepare_alone(plugin, kubelet, server):
    stuck, other = server.allocate("stuck", "gpu-0"), server.allocate("other", "gpu-1")
    kubelet.prepare(stuck, other)
    [spec] = plugin.files_of(stuck, plugin.cdi_root)
    spec.unlink()
    spec.mkdir()

    results = kubelet.unprepare(stuck, other, ClaimRef("never-prepared"))

    assert [uid for uid, result in results.items() if result.error] == [stuck.uid]
    assert str(spec) in results[stuck.uid].error
    assert len(results) == 3
    assert plugin.files_of(stuck)
    assert not plugin.files_of(other)

    spec.rmdir()
    spec.touch()
    assert not kubelet.unprepare(stuck)[stuck.uid].error
    assert not plugin.files_of(stuck)


def test_a_full_disk_is_named_with_what_to_do(plugin, kubelet, server):
    claim = server.allocate("a", "gpu-0")
    wait_for(plugin.cdi_root.exists, "the CDI folder")
    (plugin.cdi_root / f"k8s.gpu.nvidia.com-claim_{claim.uid}.yaml.tmp").symlink_to("/dev/full")
    error = kubelet.prepare(claim)[claim.uid].error
    assert error.endswith(".yaml: No space left on device; free some space on that file system")
    assert plugin.files_of(claim) == []


def test_six_calls_race_for_one_gpu_and_one_wins(kubelet, server):
    claims = [server.allocate(f"racer-{n}", "gpu-0") for n in range(6)]
    with futures.ThreadPoolExecutor(6) as threads:
        errors = list(threads.map(lambda claim: kubelet.prepare(claim)[claim.uid].error, claims))
    assert sorted("is held by" in error for error in errors) == [False, *[True] * 5]
    assert errors.count("") == 1


def test_a_claim_that_uses_up_the_time_fails_alone_and_the_call_still_answers(kubelet, server):
    slow, quick = server.allocate("slow", "gpu-0"), server.allocate("quick", "gpu-1")
    may_answer = threading.Event()
    server.before_request = lambda method, path: "slow" in path and may_answer.wait(60)
    results = kubelet.prepare(slow, quick, seconds=3)
    may_answer.set()
    assert "unreachable (ReadTimeout" in results[slow.uid].error
    assert results[quick.uid].devices


def test_handshakes_and_other_gpus_are_served_while_300_calls_wait(
    plugin, kubelet, server, node, uuids
):
    wait_for(server.slices, "the slice")
    node.fault("nvmlDeviceGetMemoryInfo", delay=600, gpu=uuids["gpu-0"])
    claims = [server.allocate(f"queued-{n}", "gpu-0") for n in range(300)]
    with futures.ThreadPoolExecutor(300) as threads:
        calls = [threads.submit(kubelet.prepare, claim) for claim in claims]
        try:
            while sum("queued" in path for _, path in server.requests) < 300:
                assert handshake(plugin.sockets.registration).name == "gpu.nvidia.com"
            other = server.allocate("other", "gpu-1")
            assert kubelet.prepare(other, seconds=5)[other.uid].devices
            assert not any(call.done() for call in calls)
        finally:
            node.clear_faults()


def test_a_gpu_that_came_back_since_the_last_scan_is_prepared(new_rig, node, uuids):
    node.lose(uuids["gpu-0"])
    rig = new_rig()
    claim = rig.claim("gpu-0")
    with pytest.raises(PluginError, match="GPU_IS_LOST"):
        rig.prepare(claim)
    node.reset(uuids["gpu-0"])
    assert rig.prepare(claim)


def test_a_gpu_that_came_back_is_found_by_a_child_process(new_plugin, server, node, uuids):
    node.lose(uuids["gpu-0"])
    claim = server.allocate("a", "gpu-0")
    with new_plugin() as plugin, plugin.register() as kubelet:
        assert "GPU_IS_LOST" in kubelet.prepare(claim)[claim.uid].error
        node.reset(uuids["gpu-0"])
        # On a busy machine the child can take longer than a scan waits for it.
        wait_for(lambda: kubelet.prepare(claim)[claim.uid].devices, "a prepare to succeed")


def test_sigterm_ends_the_plugin_cleanly_even_while_nvml_hangs(plugin, kubelet, server, node):
    held, waiting = server.allocate("held", "gpu-0"), server.allocate("waiting", "gpu-1")
    kubelet.prepare(held)
    files, slices = plugin.files_of(held), wait_for(server.slices, "the slice")
    node.fault("nvmlDeviceGetMemoryInfo", delay=600)
    with futures.ThreadPoolExecutor() as threads:
        call = threads.submit(kubelet.prepare, waiting)
        wait_for(lambda: any("waiting" in path for _, path in server.requests), "the call")
        assert plugin.stop() == 0
        assert isinstance(call.exception(), grpc.RpcError)
    assert list(plugin.folder.rglob("*.sock")) == []
    assert (plugin.files_of(held), plugin.files_of(waiting)) == (files, [])
    assert server.slices() == slices


def test_a_killed_plugins_sockets_are_taken_over_and_a_live_ones_are_not(
    plugin, kubelet, new_plugin
):
    rival = new_plugin()
    rival.start()
    assert rival.process.wait(30) == 1
    assert "another plugin is serving" in rival.log()
    assert kubelet.prepare() == {}

    plugin.process.kill()
    plugin.process.wait()
    plugin.start()
    with plugin.register() as again:
        assert again.prepare() == {}
