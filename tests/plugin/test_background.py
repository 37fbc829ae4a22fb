import os
import signal
from pathlib import Path

from gpu_dra.background import Background
from gpu_dra.mock.plugin import wait_for
from tests.go_plugin import GoPlugin
from tests.rig import NODE_NAME


def test_a_thread_that_dies_ends_the_plugin_with_a_failure(caplog):
    background = Background()
    background.repeat("doomed", lambda: 1 / 0)
    assert background.wait() == 1
    assert background.stopping.is_set()
    assert caplog.records[-1].fields == {"thread": "doomed"}


def test_a_sigterm_that_another_thread_receives_stops_the_plugin(plugin):
    def is_waiting():
        status = Path(f"/proc/{pid}/task/{pid}/status").read_text()
        return "found a GPU" in plugin.log() and "sleeping" in status

    pid = plugin.process.pid
    wait_for(is_waiting, "the main thread's wait")
    # Linux gives a signal to the thread whose ID it was sent to.
    oldest = min({*map(int, os.listdir(f"/proc/{pid}/task"))} - {pid})
    os.kill(oldest, signal.SIGTERM)
    assert plugin.process.wait(30) == 0


def test_a_takeover_in_which_nvml_hangs_can_be_stopped(new_plugin, node):
    plugin = new_plugin()
    GoPlugin(node, plugin.state_folder, plugin.cdi_root, NODE_NAME).prepare("gpu-0")
    node.fault("nvmlInitWithFlags", delay=600)
    with plugin:
        wait_for(lambda: "NVML has not answered" in plugin.log(), "the news of the hang", 60)
        assert (plugin.stop(), "serving" in plugin.log()) == (0, False)
