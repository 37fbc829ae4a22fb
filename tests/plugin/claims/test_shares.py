"""Several claims on one device."""

import os
import threading

import pytest

from gpu_dra import quantity
from gpu_dra.claims.holders import Holders
from gpu_dra.claims.ledger import Ledger
from gpu_dra.devices import offer
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from tests import mig, sharing
from tests.rig import result
from tests.sharing import entry, mps, share, time_slice

LARGE = "gpu-0-mig-3g40gb-9-4"


@pytest.fixture
def rig(new_rig, request):
    return new_rig(consumable_shares=Shares.parse(getattr(request, "param", "memory")))


def policy(value, default, least, step):
    valid = {"min": least, "max": value, "step": step}
    return {"value": value, "requestPolicy": {"default": default, "validRange": valid}}


def limits(rig, grant):
    env = rig.container(grant)[0]
    names = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    return tuple(map(env.get, names))


@pytest.mark.parametrize(
    ("rig", "capacity"),
    [
        ("memory", {"memory": policy("81559Mi", "81559Mi", "1Mi", "1Mi")}),
        ("unlimited", {"memory": policy("81559Mi", "0", "0", "1Mi")}),
        ("4", {"memory": policy("81559Mi", "0", "0", "1Mi"), "shares": policy("4", "1", "1", "1")}),
    ],
    indirect=["rig"],
)
def test_shares_are_published_as_the_go_plugin_does(rig, capacity):
    device = rig.offered()[0]
    assert (device.allow_multiple_allocations, device.capacity) == (True, capacity)


def test_a_gpus_other_shares_are_read_again_only_when_they_have_changed(rig, monkeypatch):
    def read(ledger, uid):
        reads.append(uid)
        return real(ledger, uid)

    held = rig.prepared("gpu-0", **share(memory="10Gi"))
    os.utime(rig.record_file(held), (0, 0))
    rig.prepared("gpu-0", **share(memory="1Gi"))
    reads, real = [], Ledger.read
    monkeypatch.setattr(Ledger, "read", read)
    rig.prepared("gpu-0", **share(memory="1Gi"))
    assert held.uid not in reads

    # As the other instance in an upgrade sees it, which takes no look in between.
    other, uuid = Holders(rig.ledger, allows_shares=True), rig.snapshot.uuids["gpu-0"]
    assert other.in_shares(uuid) == {"gpu-0": {"memory": 12 << 30}}
    rig.unprepare(held)
    rig.allocate(held, "gpu-0", **share(memory="70Gi"))
    rig.prepare(held)
    assert other.in_shares(uuid) == {"gpu-0": {"memory": 72 << 30}}


def test_a_share_of_a_partition_takes_none_of_its_engines_unless_it_asks(rig, node, uuids):
    node.mig(uuids["gpu-0"], "3g.40gb")
    rig.scan()
    capacity = rig.offered()[0].capacity
    assert [name for name, c in capacity.items() if c["requestPolicy"]["default"] != "0"] == [
        "memory"
    ]


def test_shares_fill_a_device_and_no_more(rig):
    first = rig.prepared("gpu-0", **share(memory="40Gi"))
    rig.prepared("gpu-0", **share(memory="40599Mi"))
    rig.restart()
    late = rig.claim("gpu-0", **share(memory="1Mi"))
    with pytest.raises(PluginError, match="has 0 of memory left for a share of 1Mi"):
        rig.prepare(late)
    rig.prepare(first)
    rig.unprepare(first)
    rig.prepare(late)


@pytest.mark.parametrize("rig", ["2"], indirect=True)
def test_a_count_of_shares_is_kept_also_within_one_claim(rig):
    results = [result("gpu-0", request=name, **share(shares="1")) for name in "abc"]
    with pytest.raises(PluginError, match="has 0 of shares left"):
        rig.prepared(*results)
    grants = rig.prepare(rig.claim(*results[:2]))
    assert [grant.share_id for grant in grants] == [r.share_id for r in results[:2]]
    assert grants[0].cdi_ids[0] != grants[1].cdi_ids[0]


def test_a_share_and_a_sole_holder_exclude_each_other(rig):
    rig.prepared("gpu-0")
    rig.prepared("gpu-1", **share(memory="1Gi"))
    for device, fields in {"gpu-0": share(memory="1Gi"), "gpu-1": {}}.items():
        with pytest.raises(PluginError, match="is held by claim"):
            rig.prepared(device, **fields)


def test_shares_of_two_devices_that_overlap_exclude_each_other(rig):
    rig.restart(feature_gates=mig.DYNAMIC)
    rig.prepared(LARGE, **share(memory="1Gi"))
    with pytest.raises(PluginError, match=f"overlaps {LARGE}, which is held"):
        rig.prepared("gpu-0", **share(memory="1Gi"))


def test_the_publisher_hears_of_a_share_at_once(rig):
    claim = rig.claim("gpu-0", **share(memory="1Gi"))
    for call in (rig.prepare, rig.unprepare):
        with rig.core.inventory.notifying(woken := threading.Event()):
            call(claim)
        assert woken.is_set()


def test_with_shares_switched_off_the_holders_stay_and_no_other_joins(rig):
    claims = [rig.prepared("gpu-0", **share(memory="1Gi")) for _ in range(2)]
    rig.restart(consumable_shares=None)
    rig.prepare(claims[0])
    with pytest.raises(PluginError, match="is held by claim"):
        rig.prepared("gpu-0", **share(memory="1Gi"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (time_slice("Long"), time_slice("Short")),
        (time_slice("Long"), entry()),
        (entry(), mps()),
        (mps(), entry()),
        (mps(threads=50), mps(threads=60)),
    ],
)
def test_a_share_whose_config_conflicts_is_refused(rig, node, supervisor, first, second):
    rig.prepared("gpu-0", config=[first], **share(memory="1Gi"))
    before = node.show(), rig.files()
    with pytest.raises(PluginError, match=r"shared with claim team/claim-0 .* conflicts"):
        rig.prepared("gpu-0", config=[second], **share(memory="1Gi"))
    assert (node.show(), rig.files()) == before


@pytest.mark.parametrize(
    "configs",
    [(entry(), time_slice("Default")), (mps(memory="1Gi"), mps(per_device={"0": "1024Mi"}))],
)
def test_configs_that_mean_the_same_do_not_conflict(rig, supervisor, configs):
    for config in configs:
        rig.prepared("gpu-0", config=[config], **share(memory="1Gi"))


def test_a_full_device_waits_for_a_share_that_was_deleted_by_force(rig):
    rig.prepared("gpu-0", **share(memory="30Gi"))
    gone, asked = rig.prepared("gpu-0", **share(memory="30Gi")), threading.Event()
    del rig.allocations[gone.uid]
    is_gone = rig.is_gone
    rig.is_gone = lambda claim, deadline: (claim == gone and asked.set(), is_gone(claim, deadline))[
        1
    ]
    leaving = threading.Thread(target=lambda: asked.wait(20) and rig.unprepare(gone))
    leaving.start()
    rig.prepared("gpu-0", **share(memory="30Gi"))
    leaving.join()


@pytest.mark.parametrize(
    ("rig", "amounts", "expected"),
    [
        ("memory", {"memory": "20Gi"}, ("0=20480M", "25")),
        ("memory", {"memory": "81559Mi"}, ("0=81559M", "100")),
        ("memory", {"memory": "1Mi"}, ("0=1M", "1")),
        ("unlimited", {"memory": "0"}, (None, None)),
        ("3", {"memory": "0", "shares": "2"}, ("0=54372M", "66")),
        ("4", {"memory": "1Gi", "shares": "1"}, ("0=1024M", "25")),
    ],
    indirect=["rig"],
)
def test_under_mps_a_share_is_limited_to_what_it_was_allocated(rig, supervisor, amounts, expected):
    [grant] = rig.prepare(rig.claim("gpu-0", config=[mps()], **share(**amounts)))
    assert limits(rig, grant) == expected


@pytest.mark.parametrize("rig", ["4"], indirect=True)
def test_a_change_of_the_flag_moves_no_limit_and_drops_none(rig, supervisor):
    running, waiting = (rig.claim("gpu-0", config=[mps()], **share(shares="1")) for _ in range(2))
    for mode in ("4", "2", "disabled", "memory"):
        rig.restart(consumable_shares=Shares.parse(mode))
        assert limits(rig, *rig.prepare(running)) == ("0=20389M", "25")
    with pytest.raises(PluginError, match="its limits are unknown"):
        rig.prepare(waiting)


def test_the_shares_of_a_device_join_one_daemon_that_the_last_stops(rig, node, supervisor):
    before = node.show()
    claims = [rig.claim("gpu-0", config=[mps()], **share(memory=m)) for m in ("10Gi", "20Gi")]
    pipes = {rig.container(*rig.prepare(claim))[1]["/tmp/nvidia-mps"] for claim in claims}
    [daemon] = sharing.daemons(rig.folder)
    shared = sharing.pid(daemon), node.show()
    assert pipes == {daemon.pipe}

    rig.record_file(claims[0]).write_text("damaged")
    rig.unprepare(claims[0])
    assert (sharing.pid(daemon), node.show(), daemon.is_running()) == (*shared, True)
    rig.unprepare(claims[1])
    assert (sharing.daemons(rig.folder), node.show()) == ([], before)


def test_a_partition_on_demand_is_shared_under_mps_and_keeps_its_health(rig, node, supervisor):
    before = node.show()
    rig.restart(feature_gates=mig.DYNAMIC)
    config = [mps(kind="MigDeviceConfig")]
    amounts = {"memory": "10Gi"}, {"memory": "4Gi", "multiprocessors": "30"}
    claims = [rig.claim(LARGE, config=config, **share(**amount)) for amount in amounts]
    assert [limits(rig, *rig.prepare(c)) for c in claims] == [("0=10240M", "25"), ("0=4096M", "50")]
    devices, [counters, *_], _ = rig.core.offer(offer.Kept())
    total = quantity.parse(counters.counters["memory"]["value"])
    costs = {
        d.name: quantity.parse(d.consumes_counters[0].counters["memory"]["value"]) for d in devices
    }
    barred = {name for name, cost in costs.items() if cost > total}
    assert {"gpu-0", "gpu-0-mig-1g10gb-19-6"} < barred
    assert not {LARGE, "gpu-0-mig-3g40gb-9-0", "gpu-1"} & barred

    node.xid(mig.mig_uuid(node, 4), 119)
    wait_for(lambda: rig.taints(LARGE), "the taint")
    with pytest.raises(PluginError, match="is unhealthy"):
        rig.prepared(LARGE, config=config, **share(memory="1Gi"))
    rig.unprepare(claims[0])
    assert mig.layout(node) == ("enabled", ("3g.40gb", 4, 1))
    rig.unprepare(claims[1])
    assert (node.show(), sharing.daemons(rig.folder)) == (before, [])


def test_the_kubelet_gets_the_share_id(new_plugin, server):
    flags = "--feature-gates=ConsumableShares=true", "--consumable-shares=unlimited"
    shared = server.allocate("shared", {"device": "gpu-0", "shareID": "a-1"})
    with new_plugin(*flags) as plugin, plugin.register() as kubelet:
        results = kubelet.prepare(shared, plain := server.allocate("plain", "gpu-1"))
    assert results[shared.uid].devices[0].share_id == "a-1"
    assert not results[plain.uid].devices[0].HasField("share_id")
