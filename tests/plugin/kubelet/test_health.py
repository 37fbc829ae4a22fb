"""Health as the real process shows it to the kubelet, the API server and the operator."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from gpu_dra.errors import PluginError
from gpu_dra.kubelet.wire.health_pb2 import HEALTHY, UNHEALTHY
from gpu_dra.kubelet.wire.registration_pb2 import RegistrationStatus
from gpu_dra.kubelet.wire.registration_pb2_grpc import RegistrationStub
from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.kubelet import dial
from gpu_dra.mock.plugin import wait_for
from tests.observe import probe, tainted


def unhealthy(report):
    return {d.device.device_name: d.message for d in report.devices if d.health == UNHEALTHY}


def clear_fault(plugin, *arguments):
    folder = ["--kubelet-plugins-directory-path", plugin.state_folder.parent]
    command = [sys.executable, "-m", "gpu_dra", "clear-fault", *folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def status(plugin, field):
    text = Path(f"/proc/{plugin.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", text)[1])


@pytest.mark.parametrize("version", ["v1alpha1", "v1"])
def test_the_stream_reports_at_once_and_on_each_change(kubelet, node, uuids, version):
    stream = kubelet.watch_health(version)
    assert [(d.device.pool_name, d.device.device_name, d.health) for d in next(stream).devices] == [
        ("test-node", f"gpu-{minor}", HEALTHY) for minor in range(4)
    ]
    node.xid(uuids["gpu-1"], 119)
    message = "XID 119 (firmware error or timeout); the driver asks for a GPU reset"
    assert unhealthy(next(stream)) == {"gpu-1": message}
    node.unplug(uuids["gpu-2"])
    wait_for(lambda: "no longer on the bus" in unhealthy(next(stream)).get("gpu-2", ""), "gpu-2")


def test_the_stream_repeats_itself_and_does_not_hold_up_a_stop(plugin, kubelet):
    stream = kubelet.watch_health()
    first, second = (next(stream).devices[0].last_updated_time for _ in range(2))
    assert 0 < second - first < 30
    assert plugin.stop() == 0
    assert list(stream) == []


def test_a_thousand_reconnects_grow_neither_threads_nor_memory(plugin, kubelet):
    def reconnect(times):
        for _ in range(times):
            stream = kubelet.watch_health()
            next(stream)
            stream.cancel()
        return status(plugin, "Threads"), status(plugin, "VmRSS")

    threads, kib = reconnect(200)
    more_threads, more_kib = reconnect(1000)
    assert more_threads - threads <= 4
    assert more_kib - kib < 1024


def test_a_faulty_gpu_is_tainted_announced_let_go_and_taken_back_after_its_reset(
    plugin, server, node, uuids
):
    wait_for(server.slices, "the slice")
    with pytest.raises(PluginError, match="in use by another client"):
        node.reset(uuids["gpu-1"], strict=True)

    node.xid(uuids["gpu-1"], 119)

    [taint] = wait_for(lambda: tainted(server), "the taint")["gpu-1"]
    assert taint.items() >= {"key": "gpu.nvidia.com/xid", "value": "119"}.items()
    event = wait_for(server.events, "the event")[0]
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "test-node")
    assert f"gpu-1 ({uuids['gpu-1']}) is unhealthy: XID 119" in event["message"]

    def reset():
        # The others are watched all the while.
        if not node.is_open(uuids["gpu-1"]) and node.is_open(uuids["gpu-0"]):
            with contextlib.suppress(PluginError):
                return node.reset(uuids["gpu-1"], strict=True) or True
        return False

    wait_for(reset, "the plugin to let go of the GPU")
    wait_for(lambda: not tainted(server), "the recovery", 20)
    wait_for(lambda: server.events()[-1]["reason"] == "GPURecovered", "its event")


def test_clear_fault_frees_a_gpu_under_a_running_plugin(plugin, kubelet, server, node, uuids):
    wait_for(server.slices, "the slice")
    node.xid(uuids["gpu-1"], 119)
    node.xid(uuids["gpu-2"], 79)
    wait_for(lambda: len(tainted(server)) == 2, "the taints")
    wait_for(lambda: "gpu-lost" in str(tainted(server)["gpu-2"]), "the reading after the XID")

    code, output = clear_fault(plugin, "gpu-1")

    assert code == 0
    assert "Cleared the fault of gpu-1: XID 119" in output
    assert "still says: the driver asks for a GPU reset" in output
    claim = server.allocate("a", "gpu-1")
    assert kubelet.prepare(claim)[claim.uid].devices
    wait_for(lambda: list(tainted(server)) == ["gpu-2"], "the taint to go")
    assert clear_fault(plugin, uuids["gpu-1"], "--mock", node.folder) == (
        0,
        "gpu-1 has no fault.\n",
    )
    for device, complaint in [("gpu-2", "stays unhealthy: XID 79"), ("gpu-9", "gpu-0, gpu-1")]:
        code, output = clear_fault(plugin, device)
        assert (code, complaint in output) == (1, True)


def test_the_plugin_is_alive_while_nvml_hangs_and_ready_once_registered_and_published(
    new_plugin, server, node
):
    def refuse(method, path):
        raise Refusal(503, "down")

    node.fault("nvmlInit", delay=600)
    with new_plugin("--healthcheck-port", "0") as plugin:
        wait_for(lambda: probe(plugin, "liveness"), "liveness")
        assert probe(plugin, "")
        assert not probe(plugin, "readiness")
        node.clear_faults()
        wait_for(server.slices, "the slice")
        assert not probe(plugin, "readiness")
        plugin.register().channel.close()
        wait_for(lambda: probe(plugin, "readiness"), "readiness")

        server.before_request = refuse
        node.lose(node.show()["gpus"][0]["uuid"])
        wait_for(lambda: not probe(plugin, "readiness"), "a change that cannot be published")
        assert probe(plugin, "liveness")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            probe(plugin, "other")
        plugin.sockets.registration.unlink()
        assert not probe(plugin, "liveness")


def test_a_plugin_that_the_kubelet_has_refused_asks_for_a_restart(new_plugin):
    with new_plugin("--healthcheck-port", "0") as plugin:
        plugin.wait_serving()
        with dial(plugin.sockets.registration) as channel:
            RegistrationStub(channel).NotifyRegistrationStatus(RegistrationStatus(error="no"))
        assert not probe(plugin, "liveness")
        plugin.register().channel.close()
        assert probe(plugin, "liveness")


def test_without_a_driver_the_plugin_registers_and_unprepares(plugin, kubelet, server, node):
    claim = server.allocate("a", "gpu-0")
    kubelet.prepare(claim)
    plugin.stop()
    hidden = node.driver_root.rename(node.folder / "hidden")
    plugin.start()
    with plugin.register() as again:
        assert not again.unprepare(claim)[claim.uid].error
    assert plugin.files_of(claim) == []
    wait_for(lambda: not server.slices()[0]["spec"]["devices"], "an empty slice")
    assert "tried /, /usr/lib64" in plugin.log()
    hidden.rename(node.driver_root)
    wait_for(lambda: server.slices()[0]["spec"]["devices"], "the GPUs")


def test_with_every_state_file_cut_in_half_a_held_gpu_stays_held(plugin, kubelet, server):
    held, rival, other = (
        server.allocate(n, d) for n, d in zip("abc", ("gpu-0", "gpu-0", "gpu-1"), strict=True)
    )
    kubelet.prepare(held)
    plugin.stop()
    for file in (*plugin.state_folder.rglob("*"), *plugin.cdi_root.iterdir()):
        if file.is_file():
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    plugin.start()
    with plugin.register() as again:
        results = again.prepare(rival, other)
        assert f"(UID {held.uid})" in results[rival.uid].error
        assert results[other.uid].devices
        assert not again.unprepare(held)[held.uid].error
        assert plugin.files_of(held) == []
        assert again.prepare(rival)[rival.uid].devices


def test_the_fault_of_a_gpu_without_a_driver_is_shown_and_cleared(new_plugin, server, node, uuids):
    def functions_fault():
        folder = ["--kubelet-plugins-directory-path", plugin.state_folder.parent]
        command = [sys.executable, "-m", "gpu_dra", "status", *folder, "--json"]
        shown = json.loads(subprocess.run(command, capture_output=True).stdout)["devices"]
        return next(device["reason"] for device in shown if device["name"] == "gpu-vfio-0")

    with new_plugin("--feature-gates", "PassthroughSupport=true") as plugin:
        plugin.register()
        wait_for(server.slices, "the slices")
        node.xid(uuids["gpu-1"], 119)
        wait_for(lambda: tainted(server), "the taint")
        node.bind(uuids["gpu-1"], None)
        wait_for(lambda: "a GPU has vanished" in plugin.log(), "the next scan")
        assert "XID 119" in functions_fault()
        assert clear_fault(plugin, "gpu-vfio-0")[0] == 0
        assert functions_fault() is None


def test_clear_fault_takes_a_name_for_the_gpu_that_had_it_last(new_rig, new_plugin, node, uuids):
    node.bind(uuids["gpu-2"], "vfio-pci")
    rig, plugin = new_rig(feature_gates=frozenset({"PassthroughSupport"})), new_plugin()
    assert clear_fault(plugin, "gpu-vfio-1") == (0, "gpu-vfio-1 has no fault.\n")
    for name, xid, function in (("gpu-1", 48, "gpu-vfio-0"), ("gpu-2", 119, "gpu-vfio-1")):
        if name == "gpu-2":
            node.bind(uuids[name], "nvidia")
            wait_for(lambda: "gpu-1" in rig.scan().gpus, "the newcomer")
        node.xid(uuids[name], xid)
        wait_for(lambda function=function: function in rig.scan().faults, "the fault")
        node.bind(uuids[name], None)
        rig.scan()
    code, said = clear_fault(plugin, "gpu-1")
    assert (code, "XID 119" in said, "not bound to NVIDIA's driver" in said) == (0, True, True)
    assert rig.scan().faults.keys() == {"gpu-vfio-0"}
