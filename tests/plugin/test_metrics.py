import re
import time
import urllib.error
from concurrent import futures
from pathlib import Path

import pytest

from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.plugin import wait_for
from tests import go_plugin, observe, sharing
from tests.rig import NODE_NAME

DRIVER = 'driver="gpu.nvidia.com"'


@pytest.fixture
def plugin(new_plugin):
    with new_plugin("--http-endpoint", ":0", "--metrics-path", "/m") as plugin:
        yield plugin


@pytest.fixture
def url(plugin):
    [port] = wait_for(lambda: re.findall(r'scrapes" port=(\d+)', plugin.log()), "the port")
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def scrape(url):
    return lambda: observe.metrics(f"{url}/m")


def test_calls_have_the_go_plugins_names_and_labels(kubelet, server, scrape, uuids):
    assert scrape()["gpu_dra_kubelet_last_call_timestamp_seconds"] == 0
    first, second = server.allocate("first", "gpu-0", "gpu-1"), server.allocate("second", "gpu-0")
    began_at = time.time()
    kubelet.prepare(first)
    kubelet.prepare(second)
    found, prepare = scrape(), f'{{{DRIVER},operation="prepare"}}'
    held = f'nvidia_dra_prepared_devices{{device_type="gpu",{DRIVER},node="{NODE_NAME}"}}'
    holder = (
        'gpu_dra_device_claim{admin_access="false",claim_name="first",claim_namespace="default",'
        f'claim_uid="{first.uid}",device="gpu-1",gpu_uuid="{uuids["gpu-1"]}"}}'
    )
    expected = {
        f"nvidia_dra_requests_total{prepare}": 1,
        f"nvidia_dra_request_duration_seconds_count{prepare}": 1,
        f'nvidia_dra_request_duration_seconds_bucket{{{DRIVER},le="12.8",operation="prepare"}}': 1,
        f"nvidia_dra_requests_inflight{prepare}": 0,
        f'nvidia_dra_node_prepare_errors_total{{{DRIVER},error_type="prepare_devices"}}': 1,
        held: 2,
        holder: 1,
        "gpu_dra_registered": 1,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert began_at <= found["gpu_dra_kubelet_last_call_timestamp_seconds"] <= time.time()

    kubelet.unprepare(first)
    found = scrape()
    assert (found[held], holder in found) == (0, False)


def test_a_slow_prepare_is_in_flight_and_only_a_failed_undo_is_pending(
    kubelet, server, scrape, node, plugin
):
    claim = server.allocate("slow", "gpu-0", config=[sharing.time_slice("Long")])
    node.fault("nvidia-smi", delay=30)
    with futures.ThreadPoolExecutor() as threads:
        call = threads.submit(kubelet.prepare, claim)
        wait_for(lambda: plugin.files_of(claim), "the record")
        kubelet.prepare(server.allocate("queued", "gpu-0"), seconds=1)
        found = scrape()
        node.clear_faults()
    assert not call.result()[claim.uid].error
    assert found[f'nvidia_dra_requests_inflight{{{DRIVER},operation="prepare"}}'] == 1
    assert found[f'nvidia_dra_node_prepare_errors_total{{{DRIVER},error_type="lock_acquire"}}'] == 1
    assert found["gpu_dra_undos_pending"] == 0

    node.fault("nvidia-smi", error="UNKNOWN")
    kubelet.unprepare(claim)
    assert scrape()["gpu_dra_undos_pending"] == 1
    node.clear_faults()
    kubelet.unprepare(claim)
    assert scrape()["gpu_dra_undos_pending"] == 0


def test_health_sync_and_rivals_follow_the_node(server, scrape, node, uuids, folder):
    def refuse(method, path):
        raise Refusal(500, "down")

    health = f'gpu_dra_device_healthy{{device="gpu-2",gpu_uuid="{uuids["gpu-2"]}"}}'
    rival = 'gpu_dra_rival_plugin{kind="device_plugin"}'
    wait_for(lambda: scrape()["gpu_dra_slices_synced"], "the sync")
    assert [scrape()[name] for name in (health, "gpu_dra_driver_up", rival)] == [1, 1, 0]
    server.before_request = refuse
    node.xid(uuids["gpu-2"], 79)
    # The list that follows the first watch can fail before the XID is heard.
    wait_for(lambda: not scrape()[health], "the fault")
    wait_for(lambda: not scrape()["gpu_dra_slices_synced"], "the failed sync")
    with go_plugin.listening(folder / "device-plugins/nvidia-gpu.sock"):
        assert [scrape()[name] for name in (health, rival)] == [0, 1]


def test_other_paths_are_not_found_and_many_scrapes_are_all_answered(url, scrape):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        observe.metrics(f"{url}/metrics")
    assert all(scrape() for _ in range(40))


def test_a_port_that_is_taken_ends_the_start(url, new_plugin):
    with new_plugin("--http-endpoint", url.removeprefix("http://"), pod_uid="second") as second:
        assert second.process.wait(30) == 1
    assert "set another --http-endpoint" in second.log()


def test_the_manual_lists_exactly_the_metrics_that_are_served(kubelet, server, scrape):
    kubelet.prepare(server.allocate("claim", "gpu-0"))
    pattern = r"\b(?:gpu|nvidia)_dra_\w+?(?=_bucket|_sum|_count|\b)"
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert set(re.findall(pattern, str(scrape()))) == set(re.findall(pattern, manual))


def test_a_plugin_that_waits_calls_no_held_device_unhealthy(plugin, kubelet, server, folder):
    kubelet.prepare(server.allocate("claim", "gpu-0"))
    plugin.stop()
    with go_plugin.listening(plugin.sockets.dra):
        plugin.start()
        wait_for(server.events, "the event")
        [port] = re.findall(r'scrapes" port=(\d+)', plugin.log())
        found = observe.metrics(f"http://127.0.0.1:{port}/m")
    assert found['gpu_dra_rival_plugin{kind="dra_plugin"}'] == 1
    assert not [name for name in found if name.startswith("gpu_dra_device_healthy")]
