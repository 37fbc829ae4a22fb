import json

import pytest

from gpu_dra import nvml
from gpu_dra.devices import exclusion
from gpu_dra.devices.scan import lane, session, survey
from gpu_dra.devices.scan.reading import Failed
from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for

OTHERS = ["gpu-0", "gpu-2", "gpu-3"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(survey, "PATIENCE_SECONDS", 0.2)


@pytest.mark.parametrize(
    "function", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetName", "nvmlDeviceGetFieldValues"]
)
@pytest.mark.parametrize("at_start", [True, False])
def test_a_fault_on_one_gpu_costs_that_gpu_only_and_only_while_it_lasts(
    new_rig, node, uuids, function, at_start
):
    rig = None if at_start else new_rig()
    node.fault(function, error="UNKNOWN", gpu=uuids["gpu-1"])
    rig = rig or new_rig()
    assert rig.usable() == OTHERS
    node.clear_faults()
    assert len(rig.usable()) == 4


@pytest.mark.parametrize(
    "function",
    ["nvmlDeviceGetRemappedRows", "nvmlDeviceGetTotalEccErrors", "nvmlDeviceRegisterEvents"],
)
@pytest.mark.parametrize("error", ["NOT_SUPPORTED", "NO_PERMISSION"])
def test_a_gpu_that_cannot_tell_of_its_health_is_usable(new_rig, node, function, error):
    node.fault(function, error=error)
    rig = new_rig()
    rig.prepared("gpu-0")
    assert len(rig.usable()) == 4


@pytest.mark.parametrize("times", [1, None])
def test_an_event_set_that_a_failed_registration_has_spoilt_is_replaced(
    new_rig, node, uuids, monkeypatch, times
):
    def watch(events, index, gpu):
        tried.setdefault(gpu.name, {})[events] = None
        real(events, index, gpu)

    tried, real = {}, nvml.EventSet.watch
    monkeypatch.setattr(nvml.EventSet, "watch", watch)
    node.fault("nvmlDeviceRegisterEvents", error="UNKNOWN", gpu=uuids["gpu-0"], times=times)
    rig = new_rig()
    assert [len(rig.usable()) for _ in range(4)] == [4] * 4
    # It gets one more try at once. If that fails too, the others get a set without it.
    assert (len(tried["gpu-0"]), len(tried["gpu-1"])) == (2, 2 if times else 3)


def test_a_name_that_is_not_text_costs_no_more_than_a_failed_call(rig, monkeypatch):
    monkeypatch.setattr("pynvml.nvmlDeviceGetName", lambda handle: b"\xff".decode())
    assert rig.usable() == []
    monkeypatch.undo()
    assert len(rig.usable()) == 4


def test_a_busy_moment_withdraws_nothing(rig, node, uuids):
    node.fault("nvmlDeviceGetName", error="TIMEOUT", gpu=uuids["gpu-0"], times=2)
    assert [len(rig.usable()) for _ in range(3)] == [4, 4, 4]


@pytest.mark.parametrize(
    "fault",
    [
        {"function": "nvmlDeviceGetName", "delay": 1, "times": 4},
        {"function": "nvmlDeviceGetUUID", "error": "IN_USE", "times": 12},
        {"function": "nvmlInit", "error": "TIMEOUT", "times": 3},
    ],
)
def test_a_slow_or_busy_start_is_waited_out(new_rig, node, impatient, fault):
    node.fault(**fault)
    rig = new_rig()
    assert rig.prepare(rig.claim("gpu-0"))


def test_a_restart_withdraws_no_gpu_that_is_slow_to_answer(rig, node, uuids, impatient):
    before = rig.offered()
    rig.stop()
    node.fault("nvmlDeviceGetName", delay=600, gpu=uuids["gpu-1"])
    rig.restart()
    assert rig.offered() == before


def test_a_gpu_that_hangs_holds_up_no_scan_and_is_withdrawn(
    rig, node, uuids, impatient, monkeypatch
):
    node.fault("nvmlDeviceGetName", delay=600, gpu=uuids["gpu-1"])
    assert len(rig.usable()) == 4

    monkeypatch.setattr(session, "_DRAIN_SECONDS", 0.1)
    monkeypatch.setattr(lane, "HANG_SECONDS", 1)
    wait_for(lambda: rig.usable() == OTHERS, "the withdrawal")
    with pytest.raises(PluginError, match=r"gpu-1 .*NVML has not answered"):
        rig.prepared("gpu-1")
    node.xid(uuids["gpu-2"], 200)
    wait_for(lambda: rig.taints("gpu-2"), "another GPU's XID")

    node.clear_faults()
    wait_for(lambda: "gpu-1" in rig.usable(), "the GPU's return")


def test_a_call_that_hangs_for_minutes_ends_the_plugin_to_free_the_gpus(rig, monkeypatch):
    rig.stop()
    rig.core.session.ensure(frozenset(), print)
    monkeypatch.setattr(session, "STUCK_SECONDS", 0)
    with rig.core.session.use(0), pytest.raises(session.Stuck):
        rig.core.session.ensure(frozenset({0}), print)


def test_several_slow_calls_are_no_hang(rig, node, uuids, monkeypatch):
    monkeypatch.setattr(lane, "HANG_SECONDS", 0.9)
    for function in ("GetUUID", "GetMinorNumber", "GetMigMode", "GetMemoryInfo"):
        node.fault(f"nvmlDevice{function}", delay=0.3, gpu=uuids["gpu-0"], times=1)
    assert rig.prepare(rig.claim("gpu-0"))


def test_a_gpu_that_has_never_answered_is_spared_from_the_next_start(
    new_rig, node, uuids, monkeypatch
):
    node.fault("nvmlDeviceGetName", error="UNKNOWN", gpu=uuids["gpu-1"])
    rig = new_rig()
    examined = []
    monkeypatch.setattr(rig, "_examine", lambda _, index: examined.append(index) or Failed("no"))
    rig.restart()
    assert (examined, node.is_open(uuids["gpu-1"])) == ([0], False)


def test_a_session_that_hangs_while_it_closes_withdraws_every_gpu(rig, node, uuids, monkeypatch):
    monkeypatch.setattr(lane, "HANG_SECONDS", 0.5)
    node.fault("nvmlShutdown", delay=600)
    node.xid(uuids["gpu-1"], 119)
    wait_for(lambda: rig.offered() == [], "the withdrawal")
    node.clear_faults()
    assert rig.usable() == OTHERS


def test_a_gpu_in_mig_mode_is_not_offered_or_prepared_whole(rig, node, uuids):
    node.mig(uuids["gpu-1"])
    with pytest.raises(PluginError, match="in MIG mode"):
        rig.prepared("gpu-1")
    assert rig.usable() == OTHERS
    assert rig.snapshot.vanished == set()


@pytest.mark.parametrize(
    "spelling",
    ["{uuid}", " {UUID} ,", "0000:18:00.0", "00000000:18:00.0", "18:00.0", "0000:ff:00.0\n18:00.0"],
)
def test_an_excluded_gpu_is_not_offered(rig, uuids, spelling):
    text = spelling.format(uuid=uuids["gpu-1"], UUID=uuids["gpu-1"].upper())
    rig.restart(exclude_gpus=exclusion.parse(text))
    assert rig.usable() == OTHERS
    with pytest.raises(PluginError, match="gpu-1: --exclude-gpus names it"):
        rig.prepared("gpu-1")


def test_an_exclusion_that_matches_nothing_is_reported(new_rig, caplog):
    new_rig(exclude_gpus=exclusion.parse("ff:00.0,18:00.0"))
    assert {"gpus": "0000:ff:00.0"} in [record.fields for record in caplog.records]


def test_a_passing_nvml_error_in_a_prepare_is_waited_out_and_a_lasting_one_is_not(rig, node):
    node.fault("nvmlDeviceGetMemoryInfo", error="NOT_READY", times=2)
    rig.prepared("gpu-0")
    node.fault("nvmlDeviceGetMemoryInfo", error="UNKNOWN")
    with pytest.raises(PluginError, match="nvmlDeviceGetMemoryInfo failed with UNKNOWN"):
        rig.prepared("gpu-1")


@pytest.mark.parametrize("at_start", [True, False])
def test_without_a_driver_nothing_is_offered_until_it_appears(new_rig, node, at_start):
    rig = None if at_start else new_rig()
    hidden = node.driver_root.rename(node.folder / "hidden")
    rig = rig or new_rig()
    with pytest.raises(PluginError, match=r"tried /, /usr/lib64.*NVIDIA_DRIVER_ROOT"):
        rig.prepared("gpu-0")
    assert rig.usable() == []
    hidden.rename(node.driver_root)
    assert len(rig.usable()) == 4


def test_the_prepare_right_after_a_driver_upgrade_gets_the_new_files(rig, node):
    claim = rig.claim("gpu-0")
    grants = rig.prepare(claim)
    node.install_driver("590.44.01")
    assert rig.prepare(claim) == grants
    spec = json.loads((rig.cdi_root / "k8s.gpu.nvidia.com-driver_files.yaml").read_text())
    sources = [mount["hostPath"] for mount in spec["containerEdits"]["mounts"]]
    assert any(source.endswith("libcuda.so.590.44.01") for source in sources)
    assert not any("580" in source.removeprefix(str(node.folder)) for source in sources)
    assert rig.offered()[0].attributes["driverVersion"] == {"version": "590.44.1"}


def test_gpus_that_vanish_and_appear_are_followed_and_the_others_keep_their_names(rig, node, uuids):
    node.unplug(uuids["gpu-1"])
    assert rig.usable() == OTHERS
    assert rig.snapshot.vanished == {"gpu-1"}
    rig.prepared(*OTHERS)

    new = node.plug("t4")
    assert rig.scan().uuids == {**uuids, "gpu-1": new}
    assert rig.snapshot.vanished == set()


def test_a_spec_is_withdrawn_from_other_hardware_also_without_its_record(rig, node, uuids):
    claims = [rig.prepared("gpu-0"), rig.prepared("gpu-1", admin_access=True)]
    for claim in claims:
        rig.record_file(claim).write_text("")
    node.swap_minors(uuids["gpu-0"], uuids["gpu-1"])
    rig.restart()
    rig.sweep()
    assert not any(rig.spec_file(claim).exists() for claim in claims)


@pytest.mark.parametrize("restart", [False, True])
def test_a_held_name_never_silently_means_other_hardware(rig, node, uuids, restart):
    moved, kept = rig.prepared("gpu-0"), rig.prepared("gpu-2")
    node.swap_minors(uuids["gpu-0"], uuids["gpu-1"])
    rig.restart() if restart else rig.scan()
    rig.sweep()

    # A container that restarts now fails, where it would have got the other GPU.
    assert [rig.spec_file(claim).exists() for claim in (moved, kept)] == [False, True]
    assert rig.events() == ["GPUMoved"]
    with pytest.raises(PluginError, match=f"prepared with gpu-0 \\({uuids['gpu-0']}\\) but now"):
        rig.prepare(moved)
    with pytest.raises(PluginError, match=r"gpu-1 .* is held by"):
        rig.prepared("gpu-1")
    rig.unprepare(moved)
    rig.prepared("gpu-1")
