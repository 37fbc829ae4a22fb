import threading

import pytest
from msgspec.structs import replace

from gpu_dra.background import Background
from gpu_dra.cluster import pool, watch
from gpu_dra.cluster.pool import PATH as SLICES
from gpu_dra.cluster.publisher import Publisher
from gpu_dra.devices.offer import Offer
from gpu_dra.devices.shares import Shares
from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.plugin import wait_for
from tests.api_contract import TAINTED, ApiContract, devices, publish, publisher, shape
from tests.sharing import share


class TestTheStandIn(ApiContract):
    @pytest.fixture(autouse=True, params=["1.34", "1.34 without alpha gates", "1.35"])
    def _version(self, request, server):
        server.store.minor_version = int(request.param[2:4])
        self.has_alpha_gates = "without" not in request.param
        if not self.has_alpha_gates:
            server.store.dropped = {
                "taints",
                "sharedCounters",
                "consumesCounters",
                "allowMultipleAllocations",
            }


@pytest.fixture
def running(api, server, monkeypatch):
    """The publisher and its watch, settled."""
    monkeypatch.setattr(watch, "WATCH_SECONDS", (1, 1))
    monkeypatch.setattr(watch, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(watch, "RETRY_SECONDS", (0.1, 1))
    monkeypatch.setattr(watch, "RECHECK_SECONDS", 0.1)
    publishing = publisher(api, server.node_name, devices(2))
    background = Background()
    for loop in (publishing, watch.SliceWatch(api, server.node_name, publishing.doubt)):
        background.repeat("loop", lambda loop=loop: loop.turn(background.stopping), 0.01)
    wait_for(lambda: server.slices() and publishing.is_published, "the first slice")
    yield
    background.stop()
    assert background.wait() == 0


def watches(server):
    return [path for _, path in server.requests if "watch=" in path]


def delete_and_await_return(server):
    [old] = server.slices()
    server.store.delete(f"{SLICES}/{old['metadata']['name']}")
    [new] = wait_for(server.slices, "the slice's return", 10)
    assert new["spec"]["devices"] == old["spec"]["devices"]
    assert new["spec"]["pool"]["generation"] > old["spec"]["pool"]["generation"]


@pytest.mark.parametrize("fate", ["drop", "expire", "stall"])
def test_a_deleted_slice_returns_whatever_became_of_the_watch(running, server, fate):
    delete_and_await_return(server)
    server.end_watches(fate)
    delete_and_await_return(server)


@pytest.mark.parametrize("fate", ["end", "drop"])
def test_nodes_whose_watches_end_together_return_apart(api, server, fate, monkeypatch):
    def on_change(version):
        if not version:
            server.end_watches(fate)

    def wait(seconds):
        waits.extend([] if stopping.is_set() else [seconds])
        stopping.set()

    waits = []
    monkeypatch.setattr(watch, "RECHECK_SECONDS", 0)
    for _ in range(30):
        stopping = threading.Event()
        stopping.wait = wait
        watch.SliceWatch(api, server.node_name, on_change).turn(stopping)
    assert (len(waits), min(waits) < 0.7, 0.8 < max(waits) <= 1.5) == (30, True, True)


def test_nodes_that_return_together_list_their_slices_apart(api, server, monkeypatch):
    def timer(seconds, *_):
        waits.append(seconds)
        server.end_watches("expire" if len(waits) < 30 else "end")
        return threading.Thread()

    waits = []
    monkeypatch.setattr(watch, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(watch.threading, "Timer", timer)
    watch.SliceWatch(api, server.node_name, lambda version: None).turn(threading.Event())
    assert (waits[0], min(waits[1:]) < 3.5, 4.5 < max(waits) <= 8) == (0, True, True)


def test_a_rotated_token_is_picked_up(running, server):
    server.rotate_token()
    server.end_watches("drop")
    delete_and_await_return(server)


@pytest.mark.parametrize("failure", [ConnectionResetError(), Refusal(503, "x"), Refusal(403, "x")])
def test_an_outage_is_outlasted(running, server, failure):
    def refuse_some(method, path):
        if len(server.requests) < until:
            raise failure

    until = len(server.requests) + 5
    server.before_request = refuse_some
    server.end_watches("drop")
    delete_and_await_return(server)


def test_an_edit_by_someone_else_is_reverted(running, server):
    [right] = server.slices()
    edited = {**right, "spec": {**right["spec"], "devices": []}}
    server.store.replace(f"{SLICES}/{right['metadata']['name']}", edited)
    wait_for(lambda: server.slices()[0]["spec"]["devices"] == right["spec"]["devices"], "repair")


def test_an_idle_node_only_renews_its_own_watch(running, server):
    wait_for(lambda: len(watches(server)) >= 2, "a renewal")
    server.requests.clear()
    wait_for(lambda: len(watches(server)) >= 2, "two more")
    assert len(server.requests) == len(watches(server))
    assert all("spec.nodeName%3Dtest-node" in path for path in watches(server))


def test_news_that_leaves_the_offer_as_it_is_costs_no_request(api, server):
    publishing = publisher(api, server.node_name, offered := devices(2))
    publishing.sync()
    server.requests.clear()
    publishing.sync()
    assert server.requests == []
    offered.pop()
    publishing.sync()
    assert shape(server.slices()) == [(1, 2, 1)]


def test_a_change_costs_one_write_and_hearing_of_it_costs_nothing(api, server):
    publishing = publisher(api, server.node_name, offered := devices(2))
    publishing.sync()
    server.requests.clear()
    offered.pop()
    publishing.sync()
    publishing.doubt(server.slices()[0]["metadata"]["resourceVersion"])
    publishing.sync()
    assert [method for method, _ in server.requests] == ["PUT"]


def test_a_change_that_the_watch_missed_does_not_block_the_next_write(api, server):
    publishing = publisher(api, server.node_name, offered := devices(2))
    publishing.sync()
    server.store.delete(f"{SLICES}/{server.slices()[0]['metadata']['name']}")
    offered.pop()
    publishing.woken.set()
    publishing.turn(threading.Event())
    assert shape(server.slices()) == [(1, 3, 1)]


def test_a_change_to_what_is_left_without_counters_is_published(api, server, new_rig):
    server.store.dropped = {"sharedCounters", "consumesCounters"}
    rig = new_rig(feature_gates=frozenset({"DynamicMIG"}))
    claim, publishing = (
        rig.prepared("gpu-0-mig-3g40gb-9-0"),
        publisher(api, server.node_name, rig.core.offer),
    )
    for expected in (3, 4):
        rig.scan()
        publishing.sync()
        assert shape(server.slices())[0][0] == expected
        rig.unprepare(claim)


@pytest.mark.parametrize(("version", "order"), [(34, "2310"), (35, "0123")])
def test_only_for_1_34_the_device_with_the_most_room_is_first(api, server, new_rig, version, order):
    server.store.minor_version = version
    rig = new_rig(consumable_shares=Shares(by_memory=True))
    publishing = publisher(api, server.node_name, rig.core.offer)
    for device, memory in {"gpu-0": "70Gi", "gpu-1": "1Gi"}.items():
        rig.prepared(device, **share(memory=memory))
        publishing.sync()
    assert "".join(device["name"][-1] for device in server.slices()[0]["spec"]["devices"]) == order


def test_nothing_is_written_before_the_gpus_are_known(api, owner):
    before = publish(api, owner, devices(2))
    assert publish(api, owner, None) == before


def test_slices_with_taints_split_at_64(api, owner):
    assert shape(publish(api, owner, [*devices(64), TAINTED])) == [(64, 1, 2), (1, 1, 2)]


def test_slices_of_other_drivers_and_nodes_are_left_alone(api, owner, server):
    [ours] = pool.slices(owner, Offer(devices(1)), 1)
    for name, change in {"a": {"driver": "nic.example.com"}, "b": {"node_name": "other"}}.items():
        body = replace(ours, metadata=pool.Metadata(name), spec=replace(ours.spec, **change))
        api.request("POST", SLICES, dict, body=body)
    before = server.slices()
    publish(api, owner, [])
    assert server.slices()[1:] == before


def test_a_node_that_was_registered_anew_becomes_the_owner(api, owner, server):
    publish(api, owner, devices(1))
    server.store.delete(f"/api/v1/nodes/{owner.name}")
    new = server.store.create("/api/v1/nodes", {"metadata": {"name": owner.name}})
    [published] = publish(api, owner, devices(1))
    assert published["metadata"]["ownerReferences"][0]["uid"] == new["metadata"]["uid"]


def test_long_node_names_give_valid_and_distinct_slice_names(owner):
    nodes = [replace(owner, name="n" * 252 + last) for last in "ab"]
    assert {
        len(name) for name in {pool.slices(n, Offer([]), 1)[0].metadata.name for n in nodes}
    } == {253}
    assert (
        pool.slices(nodes[0], Offer([]), 1)[0].metadata.name
        != pool.slices(nodes[1], Offer([]), 1)[0].metadata.name
    )


def test_a_first_slice_waits_for_the_kubelet_to_know_the_plugin(api, server):
    node = {"metadata": {"name": "live"}, "status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}}
    server.store.create("/api/v1/nodes", node)
    registered = threading.Event()
    publishing = Publisher(api, "live", lambda kept: Offer([]), lambda: True, registered)
    sync = threading.Thread(target=publishing.sync)
    sync.start()
    sync.join(0.3)
    assert server.slices() == []
    registered.set()
    sync.join()
    assert server.slices()
