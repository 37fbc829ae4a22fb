"""On the usual four H100s, gpu-vfio-0 is gpu-1, gpu-vfio-1 is gpu-2, and so on."""

import json
import os
import shutil
import threading
import uuid
from concurrent import futures
from pathlib import Path

import pytest

from gpu_dra import nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices import pci
from gpu_dra.devices.scan import survey
from gpu_dra.devices.shares import Shares
from gpu_dra.devices.vfio.kernel import Linux
from gpu_dra.errors import PluginError
from gpu_dra.mock import MockNode, openers
from gpu_dra.mock.plugin import wait_for
from tests import mig, sharing
from tests.go_plugin import GoPlugin
from tests.rig import NODE_NAME, result

GATES = frozenset({"PassthroughSupport"})
ADDRESS = "0000:18:00.0"


@pytest.fixture
def rig(new_rig):
    return new_rig(feature_gates=GATES)


def config(**iommu):
    entry = sharing.entry(kind="VfioDeviceConfig")
    entry["opaque"]["parameters"]["iommu"] = iommu
    return [entry]


def first(node):
    return node.show()["gpus"][0]


def binding(node, address=ADDRESS):
    return pci.driver(node.folder, address), pci.read(node.folder, address, "driver_override")


def nodes(rig, claim):
    found = (n for d in rig.spec(claim)["devices"] for n in d["containerEdits"]["deviceNodes"])
    return [f"{node['path']} {node['major']}:{node['minor']}" for node in found]


def offered(rig, **kept):
    rig.scan()
    return {device.name: device for device in rig.offered(**kept)}


def test_a_function_is_offered_as_the_go_plugin_offers_it(node, new_rig):
    (node.folder / "usr/share/hwdata").mkdir(parents=True)
    (node.folder / "usr/share/hwdata/pci.ids").write_text(
        "#\n0e11  Other\n\t2330  Wrong\n10de  NVIDIA\n\t20b0  GA100\n# Note\n\t2330  GH100 [H100]\n"
    )
    device = offered(new_rig(feature_gates=GATES))["gpu-vfio-0"]
    assert {name: [*value.values()] for name, value in device.attributes.items()} == {
        "type": ["vfio"],
        "uuid": [str(uuid.uuid5(uuid.NAMESPACE_DNS, ADDRESS))],
        "deviceID": ["0x2330"],
        "vendorID": ["0x10de"],
        "productName": ["GH100 [H100]"],
        "iommuFDEnabled": [True],
        "resource.kubernetes.io/pciBusID": [ADDRESS],
        "resource.kubernetes.io/pcieRoot": ["pci0000:17"],
        "resource.kubernetes.io/numaNode": [0],
    }
    assert device.capacity == {"addressableMemory": {"value": "256Gi"}}


def test_without_the_gate_none_is_offered_or_prepared(new_rig):
    rig = new_rig()
    assert len(offered(rig)) == 4
    with pytest.raises(PluginError, match="turn on the gate PassthroughSupport"):
        rig.prepared("gpu-vfio-0")


def test_a_gpu_goes_to_vfio_and_comes_back_as_it_was(rig, node):
    hardware, files = node.show(), rig.files()
    claim = rig.claim("gpu-vfio-0")
    [grant] = rig.prepare(claim)
    assert (binding(node), nodes(rig, claim)) == (("vfio-pci", "vfio-pci"), ["/dev/vfio/10 238:0"])
    assert rig.container(grant) == ({"NVIDIA_VISIBLE_DEVICES": "void"}, {})
    assert rig.prepare(claim) == (grant,)
    rig.unprepare(claim)
    assert (node.show(), binding(node), rig.files()) == (hardware, ("nvidia", "(null)"), files)
    rig.prepared("gpu-1")
    assert rig.events() == []


@pytest.mark.parametrize(
    ("iommu", "has_iommufd", "expected"),
    [
        ({"enableAPIDevice": True}, True, ["/dev/vfio/10 238:0", "/dev/vfio/vfio 10:196"]),
        ({"backendPolicy": "PreferIommuFD"}, True, ["/dev/vfio/devices/vfio0 511:0"]),
        ({"backendPolicy": "PreferIommuFD"}, False, ["/dev/vfio/10 238:0"]),
        (
            {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True},
            True,
            ["/dev/vfio/devices/vfio0 511:0", "/dev/iommu 10:121"],
        ),
    ],
)
def test_the_config_picks_the_nodes(rig, node, iommu, has_iommufd, expected):
    if not has_iommufd:
        (node.folder / "dev/iommu").unlink()
    assert nodes(rig, rig.prepared("gpu-vfio-0", config=config(**iommu))) == expected


def test_in_a_mixed_claim_only_the_gpus_request_gets_the_driver(rig):
    gpu, passed = rig.prepare(rig.claim("gpu-0", result("gpu-vfio-0", request="vm")))
    assert (bool(rig.container(gpu)[1]), rig.container(passed)[1]) == (True, {})


def test_a_grace_gpu_gets_its_variant_driver(folder, new_rig):
    node = MockNode.create(folder / "tray", board="gb200-tray")
    new_rig(node, feature_gates=GATES).prepared("gpu-vfio-0")
    assert first(node)["driver"] == "nvgrace_gpu_vfio_pci"


class TestExclusion:
    FORMS = ("gpu-1", "gpu-1-mig-1g10gb-19-0", "gpu-vfio-0")

    @pytest.mark.parametrize("restart", [False, True])
    @pytest.mark.parametrize("held", FORMS)
    def test_the_plugin_gives_one_form_at_a_time(self, new_rig, held, restart):
        rig = new_rig(feature_gates=GATES | mig.DYNAMIC)
        rig.prepared(held)
        if restart:
            rig.restart()
        for other in self.FORMS:
            with pytest.raises(PluginError, match="is free once that claim's pods have ended"):
                rig.prepared(other)

    @pytest.mark.parametrize("gates", [GATES, GATES | mig.DYNAMIC])
    def test_with_counters_a_function_uses_up_its_gpu(self, new_rig, gates):
        found = offered(new_rig(feature_gates=gates))
        assert found["gpu-vfio-0"].consumes_counters == found["gpu-1"].consumes_counters != ()
        assert found["gpu-vfio-1"].consumes_counters != found["gpu-1"].consumes_counters

    def test_without_counters_the_other_form_is_withdrawn(self, rig):
        claims = rig.prepared("gpu-2"), rig.prepared("gpu-vfio-0")
        rig.restart()
        both = {"gpu-0", "gpu-3", "gpu-vfio-2", "gpu-vfio-3"}
        assert offered(rig, counters=False).keys() == both | {"gpu-2", "gpu-vfio-0"}
        for claim in claims:
            rig.unprepare(claim)
        assert len(offered(rig, counters=False)) == 8

    def test_a_prepare_wakes_the_publisher(self, rig):
        with rig.core.inventory.notifying(woken := threading.Event()):
            rig.prepared("gpu-2")
        assert woken.is_set()

    def test_a_partition_from_before_dynamic_mig_was_turned_off_withdraws_it(self, new_rig):
        rig = new_rig(feature_gates=GATES | mig.DYNAMIC)
        rig.prepared("gpu-1-mig-1g10gb-19-0")
        rig.restart(feature_gates=GATES)
        assert "gpu-vfio-0" not in offered(rig)

    def test_a_gpu_with_shares_or_in_mig_mode_has_no_function(self, new_rig, node, uuids):
        node.mig(uuids["gpu-2"], "3g.40gb")
        rig = new_rig(feature_gates=GATES, consumable_shares=Shares(count=4))
        rig.prepared("gpu-1", **sharing.share(shares="1"))
        found = {name: device for name, device in offered(rig).items() if "vfio" in name}
        assert found.keys() == {"gpu-vfio-2", "gpu-vfio-3"}
        assert not any(device.allow_multiple_allocations for device in found.values())
        with pytest.raises(PluginError, match="MIG mode"):
            rig.prepared("gpu-vfio-1")

    def test_an_excluded_gpu_has_no_function(self, new_rig, uuids):
        rig = new_rig(feature_gates=GATES, exclude_gpus=frozenset({uuids["gpu-2"], ADDRESS}))
        assert offered(rig).keys() == {"gpu-0", "gpu-3", "gpu-vfio-2", "gpu-vfio-3"}

    @pytest.mark.parametrize("at_start", [True, False])
    def test_an_exclusion_by_uuid_holds_under_any_driver(
        self, new_rig, node, uuids, caplog, at_start
    ):
        excluded = frozenset({uuids["gpu-1"]})
        rig = new_rig(feature_gates=GATES, exclude_gpus=excluded if at_start else frozenset())
        for driver in (None, "vfio-pci"):
            node.bind(uuids["gpu-1"], driver)
            rig.restart(exclude_gpus=excluded)
            assert "gpu-vfio-0" not in offered(rig)
            with pytest.raises(PluginError, match="--exclude-gpus names it"):
                rig.prepared("gpu-vfio-0")
        assert "not found here" not in caplog.text


class TestHealth:
    @pytest.mark.parametrize("gates", [GATES, frozenset()])
    def test_a_gpu_that_is_passed_through_is_not_lost_and_the_others_are_watched(
        self, rig, node, uuids, gates
    ):
        claim = rig.prepared("gpu-vfio-0")
        rig.restart(feature_gates=gates)
        assert (rig.scan().faults, rig.snapshot.vanished) == ({}, set())
        node.xid(uuids["gpu-3"], 119)
        wait_for(lambda: rig.scan().faults, "the fault")
        assert rig.snapshot.faults.keys() - {"gpu-vfio-2"} == {"gpu-3"}
        rig.unprepare(claim)
        assert "gpu-1" in rig.usable()

    def test_a_faulty_gpu_is_not_passed_through(self, rig, node, uuids):
        node.xid(uuids["gpu-1"], 48)
        wait_for(lambda: rig.taints("gpu-vfio-0") == {"xid": "48"}, "the taint")
        with pytest.raises(PluginError, match="is unhealthy"):
            rig.prepared("gpu-vfio-0")
        assert binding(node)[0] == "nvidia"

    def test_a_function_that_leaves_the_bus_is_missed_and_renames_no_other(self, rig, node, uuids):
        claim = rig.prepared("gpu-vfio-0")
        node.unplug(uuids["gpu-1"])
        address = offered(rig)["gpu-vfio-1"].attributes["resource.kubernetes.io/pciBusID"]
        assert (rig.snapshot.vanished, address) == ({"gpu-vfio-0"}, {"string": "0000:2a:00.0"})
        with pytest.raises(PluginError, match="is not among"):
            rig.prepare(claim)
        rig.unprepare(claim)

    def test_calls_on_other_gpus_succeed_while_the_indices_shift(self, new_rig, node):
        rig = new_rig(feature_gates=GATES | mig.DYNAMIC)
        node.fault("nvmlGpuInstanceDestroy", delay=0.05)

        def cycle(device):
            for _ in range(6):
                rig.unprepare(rig.prepared(device))

        with futures.ThreadPoolExecutor() as threads:
            list(threads.map(cycle, ["gpu-vfio-0", "gpu-2", "gpu-3-mig-1g10gb-19-0", "gpu-0"]))
        assert (rig.scan().faults, rig.events()) == ({}, [])

    def test_a_call_waits_for_the_session_that_a_rebind_renews(self, rig, node, uuids):
        node.fault("nvmlInit", delay=0.5, times=1)
        node.bind(uuids["gpu-1"], "vfio-pci")
        rig.core.inventory.want_scan()
        wait_for(lambda: not node.is_open(uuids["gpu-2"]), "the old session to close")
        hardware = rig.lifecycle.node.hardware
        assert hardware.call(uuids["gpu-2"], nvml.Handle.minor, Deadline.after(20)) == 2

    def test_while_a_call_keeps_the_old_session_no_neighbour_is_blamed(self, rig, node, uuids):
        node.fault("nvmlDeviceGetName", delay=60, gpu=uuids["gpu-0"])
        rig.scan()
        node.unplug(uuids["gpu-1"])
        assert rig.scan().faults.keys() == {"gpu-1"}
        node.clear_faults()
        wait_for(lambda: "gpu-1" in rig.scan().vanished, "the new session")

    def test_a_late_failure_is_not_put_down_to_the_gpu_that_got_its_index(self, rig, node, uuids):
        node.fault("nvmlDeviceGetName", delay=60, error="GPU_IS_LOST", gpu=uuids["gpu-2"])
        rig.scan()
        node.bind(uuids["gpu-1"], "vfio-pci")
        node.clear_faults()
        assert (rig.scan().faults, rig.events()) == ({}, [])

    def test_one_that_comes_back_broken_does_not_get_its_old_node_back(self, rig, node, uuids):
        admin = rig.prepared("gpu-0", admin_access=True)
        first, second = rig.prepared("gpu-vfio-3"), rig.prepared("gpu-vfio-0")
        rig.unprepare(second)
        claim = rig.prepared("gpu-1")
        assert nodes(rig, claim) == nodes(rig, admin)
        node.fault("nvmlDeviceGetMemoryInfo", error="GPU_IS_LOST", gpu=uuids["gpu-0"])
        rig.unprepare(first)
        assert rig.scan().faults["gpu-0"].unreachable
        rig.sweep()
        assert (rig.spec_file(admin).exists(), rig.spec_file(claim).exists()) == (False, True)

    def test_one_that_is_excluded_afterwards_keeps_its_name_too(self, rig, uuids):
        for lent in reversed([rig.prepared("gpu-vfio-3"), rig.prepared("gpu-vfio-0")]):
            rig.unprepare(lent)
            rig.scan()
        claim = rig.prepared("gpu-1")
        assert nodes(rig, claim) == ["/dev/nvidia0 195:0"]
        rig.restart(exclude_gpus=frozenset({uuids["gpu-0"]}))
        assert (rig.scan().uuids, rig.snapshot.vanished) == (uuids, set())
        rig.sweep()
        assert rig.spec_file(claim).exists()

    def test_gpus_that_come_back_with_each_others_minors_keep_their_names(self, rig, node, uuids):
        admin = rig.prepared("gpu-1", admin_access=True)
        one, two = rig.prepared("gpu-vfio-0"), rig.prepared("gpu-vfio-1")
        rig.unprepare(two)
        claim = rig.prepared("gpu-2")
        assert (rig.snapshot.uuids["gpu-2"], nodes(rig, claim)) == (
            uuids["gpu-2"],
            ["/dev/nvidia1 195:1"],
        )
        rig.sweep()
        assert (rig.spec_file(admin).exists(), rig.spec_file(claim).exists()) == (False, True)
        rig.restart()
        rig.prepare(one)
        rig.unprepare(one)
        assert (len(rig.usable()), rig.snapshot.uuids, rig.snapshot.vanished) == (8, uuids, set())
        rig.stop()
        node.reboot()
        rig.restart()
        rig.prepare(claim)
        assert (rig.snapshot.uuids, nodes(rig, claim)) == (uuids, ["/dev/nvidia2 195:2"])

    def test_a_newcomer_does_not_get_the_name_of_a_gpu_that_is_away(self, node, uuids, new_rig):
        node.bind(uuids["gpu-3"], "vfio-pci")
        rig = new_rig(feature_gates=GATES)
        claim = rig.prepared("gpu-vfio-0")
        node.bind(uuids["gpu-3"], "nvidia")
        rig.scan()
        rig.unprepare(claim)
        assert rig.scan().uuids == uuids

    def test_one_that_comes_back_broken_is_tainted_until_it_answers(self, rig, node, uuids):
        claim = rig.prepared("gpu-vfio-0")
        node.fault("nvmlDeviceGetMemoryInfo", error="GPU_IS_LOST", gpu=uuids["gpu-1"])
        rig.unprepare(claim)
        assert (rig.scan().faults.keys(), rig.events()) == (
            {"gpu-1", "gpu-vfio-0"},
            ["GPUUnhealthy"],
        )
        for name in ("gpu-1", "gpu-vfio-0"):
            with pytest.raises(PluginError, match="is unhealthy"):
                rig.prepared(name)
        node.clear_faults()
        assert len(rig.usable()) == 8

    def test_a_fault_outlasts_a_bind_in_the_middle_of_a_scan(self, rig, node, uuids, monkeypatch):
        def bind_first(on_event):
            monkeypatch.setattr(rig.core.session, "numbering", numbering)
            node.bind(uuids["gpu-1"], "vfio-pci")
            return numbering(on_event)

        node.xid(uuids["gpu-1"], 48)
        wait_for(lambda: rig.scan().faults, "the fault")
        numbering = rig.core.session.numbering
        monkeypatch.setattr(rig.core.session, "numbering", bind_first)
        assert not rig.scan().vanished
        with pytest.raises(PluginError, match="is unhealthy: XID 48"):
            rig.prepared("gpu-vfio-0")

    @pytest.mark.parametrize("drivers", [(None, "vfio-pci"), ("vfio-pci", None, "vfio-pci")])
    def test_a_fault_outlasts_a_scan_between_unbind_and_bind(self, rig, node, uuids, drivers):
        node.xid(uuids["gpu-1"], 48)
        wait_for(lambda: rig.scan().faults, "the fault")
        for driver in drivers:
            node.bind(uuids["gpu-1"], driver)
            assert rig.scan().faults.keys() == {"gpu-vfio-0"}
            with pytest.raises(PluginError, match="is unhealthy: XID 48"):
                rig.prepared("gpu-vfio-0")
        assert not rig.snapshot.vanished
        node.bind(uuids["gpu-1"], "nvidia")
        node.reset(uuids["gpu-1"])
        wait_for(lambda: len(rig.usable()) == 8, "the recovery")
        assert rig.scan().left == ()

    def test_a_held_gpu_that_is_unbound_is_not_passed_through(self, rig, node, uuids):
        claim = rig.prepared("gpu-1")
        node.bind(uuids["gpu-1"], None)
        rig.scan()
        with pytest.raises(PluginError, match=claim.name):
            rig.prepared("gpu-vfio-0")

    def test_a_newcomer_keeps_the_name_that_an_unbound_gpu_had(self, node, new_rig, uuids):
        node.bind(uuids["gpu-2"], "vfio-pci")
        rig = new_rig(feature_gates=GATES)
        for name, driver in (("gpu-1", None), ("gpu-2", "nvidia"), ("gpu-1", "vfio-pci")):
            node.bind(uuids[name], driver)
            wait_for(lambda: not rig.scan().is_pending, "the readings")
        assert rig.snapshot.uuids["gpu-1"] == uuids["gpu-2"]

    def test_a_fault_from_before_an_administrators_bind_still_counts(self, rig, node, uuids):
        node.xid(uuids["gpu-1"], 48)
        wait_for(lambda: rig.scan().faults, "the fault")
        node.bind(uuids["gpu-1"], "vfio-pci")
        with pytest.raises(PluginError, match="is unhealthy: XID 48"):
            rig.prepared("gpu-vfio-0")

    def test_scans_read_no_file_that_waits_for_a_rebind(self, rig, node):
        for name in ("sriov_numvfs", "driver_override"):
            (file := node.folder / pci.DEVICES / ADDRESS / name).unlink(missing_ok=True)
            os.mkfifo(file)
        assert len(rig.usable()) == 8

    def test_a_gpu_that_was_away_only_between_two_scans_is_read_by_a_new_session(
        self, rig, node, monkeypatch
    ):
        opened, init = [], nvml.init
        monkeypatch.setattr(
            nvml, "init", lambda attach: (opened.append(attach), init(attach=attach))
        )
        node.fault("unbind", error="EIO")
        with pytest.raises(PluginError):
            rig.prepared("gpu-vfio-0")
        assert ("gpu-1" in rig.usable(), opened) == (True, [False, True])

    def test_all_gpus_can_be_away_at_once(self, rig, node):
        claim = rig.prepared(*(f"gpu-vfio-{n}" for n in range(4)))
        assert len(rig.usable()) == 4
        rig.unprepare(claim)
        assert len(rig.usable()) == 8


class TestGroups:
    def test_the_cards_audio_goes_with_it_and_a_bridge_stays(self, rig, node):
        audio, bridge = (node.add_to_group(first(node)["uuid"], k) for k in ("audio", "bridge"))
        claim = rig.prepared("gpu-vfio-0")
        assert (binding(node, audio)[0], binding(node, bridge)[0]) == ("vfio-pci", "pcieport")
        rig.unprepare(claim)
        assert binding(node, audio) == ("snd_hda_intel", "(null)")

    @pytest.mark.parametrize("cause", ["also has 0000:18:01.0", "no IOMMU group", "virtual func"])
    def test_one_that_is_not_isolated_is_refused_also_before_a_scan(self, rig, node, cause):
        folder = node.folder / pci.DEVICES / ADDRESS
        if "also" in cause:
            node.add_to_group(first(node)["uuid"], "nic")
        elif "IOMMU" in cause:
            (folder / "iommu_group").unlink()
        else:
            (folder / "virtfn0").symlink_to("../0000:18:00.4")
        with pytest.raises(PluginError, match=cause):
            rig.prepared("gpu-vfio-0")
        assert binding(node) == ("nvidia", "(null)")
        assert ("gpu-vfio-0" in offered(rig), "gpu-1" in offered(rig)) == (False, True)


class TestWaiting:
    def test_it_waits_for_another_process_to_close_the_gpu(self, rig, node, uuids):
        monitor = openers.Opened(node.folder)
        monitor.add(uuids["gpu-1"])
        with pytest.raises(PluginError, match="while it is open in an NVML session"):
            rig.prepare(rig.claim("gpu-vfio-0"), seconds=1)
        assert (first(node)["persistenceMode"], "gpu-1" in rig.usable()) == (True, True)
        with futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(rig.prepared, "gpu-vfio-0")
            wait_for(lambda: not first(node)["persistenceMode"], "the prepare")
            assert binding(node)[0] == "nvidia"
            monitor.close()
            waiting.result()

    def test_a_device_that_joins_the_group_meanwhile_stops_it(self, rig, node, uuids):
        node.set(uuids["gpu-1"], processes=1)
        with futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(rig.prepared, "gpu-vfio-0")
            wait_for(lambda: not first(node)["persistenceMode"], "the prepare")
            node.add_to_group(uuids["gpu-1"], "nic")
            node.set(uuids["gpu-1"], processes=0)
        assert "also has" in str(waiting.exception())
        assert binding(node) == ("nvidia", "(null)")

    def test_it_is_not_taken_from_a_virtual_machine_that_still_runs(self, rig, node, uuids):
        claim = rig.prepared("gpu-vfio-0")
        node.set(uuids["gpu-1"], processes=1)
        rig.prepare(claim)
        with pytest.raises(PluginError, match="is still open in"):
            rig.unprepare(claim, seconds=0.3)
        node.set(uuids["gpu-1"], processes=0)
        rig.sweep()
        assert binding(node)[0] == "nvidia"

    @pytest.mark.parametrize("operation", ["modprobe", "unbind", "bind"])
    def test_a_refusal_of_the_kernel_leaves_nothing(self, rig, node, operation):
        before = node.show(), rig.files()
        node.fault(operation, error="EIO", times=1)
        with pytest.raises(PluginError, match="Input/output error"):
            rig.prepared("gpu-vfio-0")
        assert ((node.show(), rig.files()), binding(node)) == (before, ("nvidia", "(null)"))
        rig.prepared("gpu-1")

    @pytest.mark.parametrize("operation", ["unbind", "bind"])
    def test_a_write_that_hangs_keeps_only_its_gpu_until_it_ends(
        self, rig, node, operation, monkeypatch
    ):
        monkeypatch.setattr("gpu_dra.claims.lifecycle.UNDO_SECONDS", 0.3)
        before = node.show(), rig.files()
        node.fault(operation, delay=60)
        claim = rig.claim("gpu-vfio-0")
        with pytest.raises(PluginError, match=r"the kernel to rebind .* the rollback failed"):
            rig.prepare(claim, seconds=2)
        rig.unprepare(rig.prepared("gpu-2"))
        with pytest.raises(PluginError, match="passed through for another claim"):
            rig.prepared("gpu-1")
        node.clear_faults()
        rig.unprepare(claim)
        assert (node.show(), rig.files()) == before


def test_a_gpu_that_was_on_vfio_from_the_boot_stays_there(node, uuids, new_rig):
    node.bind(uuids["gpu-1"], "vfio-pci")
    rig, hardware = new_rig(feature_gates=GATES), node.show()
    assert ("gpu-1" in offered(rig), "gpu-vfio-0" in offered(rig)) == (False, True)
    claim = rig.prepared("gpu-vfio-0")
    with pytest.raises(PluginError, match="is held by"):
        rig.prepared("gpu-vfio-0")
    rig.unprepare(claim)
    assert node.show() == hardware
    node.set(uuids["gpu-1"], processes=1)
    with pytest.raises(PluginError, match="while it is open in"):
        rig.prepare(rig.claim("gpu-vfio-0"), seconds=0.5)


def test_a_node_without_nvidias_driver_can_pass_through_and_sweep(
    node, uuids, new_rig, monkeypatch
):
    node.bind(uuids["gpu-1"], "vfio-pci")
    shutil.rmtree(node.driver_root)
    rig = new_rig(feature_gates=GATES)
    assert list(offered(rig)) == ["gpu-vfio-0"]
    claim = rig.prepared("gpu-vfio-0")
    del rig.allocations[claim.uid]
    monkeypatch.setattr("gpu_dra.claims.sweep.GRACE_SECONDS", 0)
    for processes in (1, 0):
        node.set(uuids["gpu-1"], processes=processes)
        rig.sweep()
        assert rig.spec_file(claim).exists() == bool(processes)


def test_a_persistence_mode_that_was_off_stays_off(rig, node):
    node.bind(first(node)["uuid"], "nvidia")
    rig.unprepare(rig.prepared("gpu-vfio-0"))
    assert not first(node)["persistenceMode"]


def test_virtual_functions_and_gpus_of_other_drivers_are_not_offered(node, uuids, new_rig):
    (node.folder / pci.DEVICES / "0000:5d:00.0/physfn").symlink_to(f"../{ADDRESS}")
    (node.folder / pci.DEVICES / ADDRESS / "driver").unlink()
    (node.folder / pci.DEVICES / ADDRESS / "driver").symlink_to("../nouveau")
    found = offered(new_rig(feature_gates=GATES))
    assert [name for name in found if "vfio" in name] == ["gpu-vfio-1", "gpu-vfio-2"]


def test_admin_access_binds_nothing_and_unbinds_nothing(rig, node):
    with pytest.raises(PluginError, match="admin access does not bind"):
        rig.prepared("gpu-vfio-0", admin_access=True)
    rig.prepared("gpu-vfio-0")
    rig.unprepare(rig.prepared("gpu-vfio-0", admin_access=True))
    assert binding(node)[0] == "vfio-pci"


def test_a_claim_whose_record_and_spec_are_lost_is_still_bound_back(rig, node):
    before, claim = (node.show(), rig.files()), rig.prepared("gpu-vfio-0")
    rig.record_file(claim).unlink()
    rig.spec_file(claim).unlink()
    rig.restart()
    rig.prepare(claim)
    rig.unprepare(claim)
    assert (node.show(), rig.files()) == before


@pytest.mark.parametrize("is_complete", [True, False])
def test_the_go_plugins_claim_is_inherited_with_its_metadata(
    node, uuids, folder, new_rig, is_complete
):
    audio = node.add_to_group(uuids["gpu-1"], "audio")
    node.bind(uuids["gpu-1"], "vfio-pci")
    node.kernel().write(node.folder / "sys/bus/pci/drivers/snd_hda_intel/unbind", audio)
    go = GoPlugin(node, folder / "plugins/gpu.nvidia.com", folder / "cdi", NODE_NAME)
    claim = go.prepare("gpu-vfio-0")
    (files := go.file.with_name("dra-device-metadata") / "team_go-0/gpu").mkdir(parents=True)
    spec = go.cdi_root / f"gpu.nvidia.com_metadata_{claim.uid}_gpu.json"
    spec.write_text(json.dumps({"kind": "x", "devices": [], "at": f"{files}/metadata.json"}))
    if not is_complete:
        go.leave_half_done(claim)
    rig = new_rig(feature_gates=GATES)
    with pytest.raises(PluginError, match="is held by"):
        rig.prepared("gpu-vfio-0")
    if is_complete:
        rig.allocate(claim, "gpu-vfio-0")
        rig.prepare(claim)
        assert nodes(rig, claim) == ["/dev/vfio/10 238:0"]
    rig.unprepare(claim)
    assert (first(node)["persistenceMode"], binding(node, audio)[0]) == (True, "snd_hda_intel")
    assert (files.parent.exists(), spec.exists(), go.listed()) == (False, False, set())
    rig.prepared("gpu-1")


def test_on_linux_the_users_of_a_node_are_found_by_its_name(folder):
    (node := folder / "dev/nvidia31").parent.mkdir()
    kernel = Linux(Path("/"))
    with node.open("w"):
        [user] = kernel.users(str(node))
        assert (user.endswith(f"({os.getpid()})"), kernel.users(f"{folder}/dev/nvidia3")) == (
            True,
            [],
        )
    assert kernel.users(str(node)) == []


@pytest.mark.parametrize("device", ["gpu-vfio-0", "gpu-1"])
def test_the_next_claim_waits_for_a_gpu_that_is_back_and_slow_to_answer(
    rig, node, uuids, monkeypatch, device
):
    monkeypatch.setattr(survey, "PATIENCE_SECONDS", 0.05)
    claim = rig.prepared("gpu-vfio-0")
    rig.scan()
    # So that a scan sees it back with the driver while the claim still has it.
    node.bind(uuids["gpu-1"], "nvidia")
    rig.scan()
    node.fault("nvmlDeviceGetName", delay=1, gpu=uuids["gpu-1"], times=1)
    rig.unprepare(claim)
    rig.prepared(device)
