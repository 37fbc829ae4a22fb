"""NVIDIA's two plugins on the same node."""

import json
import shutil

import pytest
from click.testing import CliRunner

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cli.main import main
from gpu_dra.devices import device_plugin
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from tests import go_plugin, mig
from tests.go_plugin import GoPlugin, listening
from tests.observe import probe
from tests.rig import NODE_NAME

ALL = ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]


@pytest.fixture
def go_socket(folder):
    return folder / "plugins/gpu.nvidia.com/dra.sock"


@pytest.mark.parametrize("pod_uid", ["", "ours"])
def test_it_waits_for_the_go_plugin_and_then_inherits_its_last_claims(
    new_plugin, server, node, folder, go_socket, pod_uid
):
    with (
        listening(go_socket) as go,
        new_plugin("--healthcheck-port", "0", pod_uid=pod_uid) as plugin,
    ):
        [event] = wait_for(server.events, "the event")
        assert "Go plugin is live" in event["message"]
        assert (probe(plugin, "liveness"), probe(plugin, "readiness")) == (True, False)
        assert (plugin.sockets.registration.exists(), server.slices()) == (False, [])
        GoPlugin(node, go_socket.parent, plugin.cdi_root, NODE_NAME).prepare("gpu-0")
        go.close()
        with plugin.register() as kubelet:
            [result] = kubelet.prepare(server.allocate("new", "gpu-0")).values()
        assert "is held by" in result.error
        wait_for(lambda: probe(plugin, "readiness"), "readiness")


def make_pod(folder, uid, *containers):
    for container in containers or ("init-container", "gpus"):
        (folder / "pods" / uid / "containers" / container).mkdir(parents=True)


def test_a_pod_that_only_looks_like_the_go_plugins_is_not_waited_for(new_plugin, folder):
    make_pod(folder, "tenant")
    with new_plugin() as plugin:
        plugin.wait_serving()


def test_it_waits_while_the_go_plugin_is_down_but_still_has_its_pod(
    new_plugin, server, folder, go_socket
):
    make_pod(folder, "go")
    make_pod(folder, "compute-domains", "init-container")
    make_pod(folder, "tenant")  # It cannot go before it is unprepared.
    go_plugin.write_kubelet_state(folder, {ClaimRef("uid", "team", "claim"): ["tenant"]})
    with listening(go_socket), new_plugin():
        wait_for(server.events, "the event")
    with new_plugin() as plugin:
        wait_for(lambda: "pod go" in plugin.log(), "it to wait")
        place = f"--kubelet-plugins-directory-path={folder}/plugins"
        shown = json.loads(CliRunner().invoke(main, ["status", "--json", place]).output)
        assert (shown["plugin"], "pod with UID go" in shown["problems"][0]) == ("waiting", True)
        shutil.rmtree(folder / "pods/go")
        plugin.wait_serving()


def test_a_plugin_that_waits_stops_cleanly(new_plugin, server, go_socket):
    with listening(go_socket), new_plugin() as plugin:
        wait_for(server.events, "the event")
        assert (plugin.stop(), go_socket.exists()) == (0, True)


@pytest.mark.parametrize("pod_uid", ["", "ours"])
def test_it_steps_down_when_the_go_plugin_starts(new_plugin, server, go_socket, pod_uid):
    with new_plugin(pod_uid=pod_uid) as plugin:
        [published] = wait_for(server.slices, "the slice")
        with listening(go_socket):
            server.store.delete(
                f"/apis/resource.k8s.io/v1/resourceslices/{published['metadata']['name']}"
            )
            assert plugin.process.wait(30) == 1
        assert "Go plugin has started" in plugin.log()
        assert (go_socket.exists(), server.slices()) == (True, [])


def test_an_instance_of_ours_at_the_go_plugins_socket_is_no_rival(plugin, new_plugin):
    plugin.wait_serving()
    with new_plugin(pod_uid="new") as new:
        new.wait_serving()
        assert "Go plugin" not in new.log() + plugin.log()


class TestDevicePlugin:
    @pytest.fixture
    def live(self, folder):
        with listening(folder / "device-plugins/nvidia-gpu.sock") as listener:
            yield listener

    def test_its_gpus_are_neither_offered_nor_prepared_until_it_has_gone(
        self, rig, live, monkeypatch
    ):
        rig.core.look_for_device_plugin()
        rig.core.look_for_device_plugin()
        assert (rig.usable(), rig.events()) == ([], ["RivalPlugin"])
        with pytest.raises(PluginError, match=r"is taken: NVIDIA's device plugin"):
            rig.prepared("gpu-0")
        live.close()
        assert rig.usable() == []  # It may only be restarting.
        monkeypatch.setattr(device_plugin, "LINGER_SECONDS", 0)
        assert rig.usable() == ALL

    def test_only_the_gpus_that_it_lists_are_withheld(self, new_rig, node, folder, uuids, live):
        node.mig(uuids["gpu-1"], "3g.40gb:0", "3g.40gb:4")
        listed = [f"{uuids['gpu-0']}::3", mig.mig_uuid(node, 0, "gpu-1"), "nvidia2", "0000:01:00.0"]
        go_plugin.write_device_checkpoint(folder, listed)
        rig = new_rig()
        assert rig.usable() == ["gpu-3"]
        rig.prepared("gpu-3")

    def test_its_pods_keep_their_gpus_after_it_has_gone(self, rig, folder, uuids):
        pods = {"running": [uuids["gpu-0"]], "deleted": [uuids["gpu-1"]]}
        go_plugin.write_device_checkpoint(folder, list(uuids.values()), pods)
        (folder / "pods/running").mkdir(parents=True)
        assert rig.usable() == ALL[1:]
        (folder / "pods/running").rmdir()
        assert rig.usable() == ALL

    def test_a_claim_that_is_there_can_be_prepared_again(self, rig, folder):
        claim = rig.prepared("gpu-0")
        with listening(folder / "device-plugins/nvidia-gpu.sock"):
            assert rig.prepare(claim)

    def test_other_device_plugins_and_dead_sockets_do_not_count(self, rig, folder):
        with listening(folder / "device-plugins/nvidia-gpu.sock"):
            pass
        with listening(folder / "device-plugins/sriov.sock"):
            assert rig.usable() == ALL

    def test_a_running_plugin_withdraws_them(self, plugin, server, folder):
        wait_for(server.slices, "the slice")
        with listening(folder / "device-plugins/nvidia-gpu.sock"):
            wait_for(lambda: not server.slices()[0]["spec"].get("devices"), "an empty slice")
            wait_for(lambda: "GPUs are not offered" in plugin.log(), "the log line")
