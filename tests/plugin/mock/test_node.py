import json
import threading
from concurrent import futures

import pynvml
import pytest
from click.testing import CliRunner

from gpu_dra.cli.main import main
from gpu_dra.mock import MockNode


def mock(*arguments, status=0):
    outcome = CliRunner().invoke(main, ["mock", *map(str, arguments)], catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome.output


@pytest.fixture
def handles(node):
    with node.as_nvml():
        pynvml.nvmlInit()
        yield [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(4)]


def test_a_mixed_node_shows_its_hardware_with_minors_unlike_the_indices(tmp_path):
    mock("create", tmp_path / "new", "--gpus", "h100=2", "--gpus", "T4=1, h100=1")
    gpus = json.loads(mock("show", tmp_path / "new"))["gpus"]
    assert [gpu["model"] for gpu in gpus] == ["h100", "h100", "t4", "h100"]
    assert sorted(gpu["minor"] for gpu in gpus) == [0, 1, 2, 3]
    assert all(gpu["minor"] != index for index, gpu in enumerate(gpus))
    assert gpus[0].keys() >= {"uuid", "migMode", "computeMode", "timeSlice", "instances"}


def test_a_lost_gpu_fails_on_handles_from_before_and_a_reset_heals_it(node, handles):
    uuid = pynvml.nvmlDeviceGetUUID(handles[0])
    mock("lose", node.folder, uuid)
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        pynvml.nvmlDeviceGetMemoryInfo(handles[0])
    assert pynvml.nvmlDeviceGetCount() == 4
    assert pynvml.nvmlDeviceGetName(handles[1]) == "NVIDIA H100 80GB HBM3"
    mock("reset", node.folder, uuid)
    assert pynvml.nvmlDeviceGetMemoryInfo(handles[0]).total == 81559 << 20


def test_a_fault_hits_only_its_function_and_gpu_and_exactly_so_often(node, handles):
    def code(handle):
        try:
            pynvml.nvmlDeviceGetPciInfo(handle)
        except pynvml.NVMLError as error:
            return error.value
        return 0

    before, uuid = node.show(), pynvml.nvmlDeviceGetUUID(handles[0])
    mock("fault", node.folder, "nvmlDeviceGetPciInfo", "--error=IN_USE", "--gpu", uuid, "--times=3")
    assert pynvml.nvmlDeviceGetUUID(handles[0]) == uuid
    assert code(handles[1]) == 0
    with futures.ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(code, [handles[0]] * 8)) == [0] * 5 + [19] * 3
    assert node.show() == before


def test_clearing_the_faults_ends_a_delay_that_has_begun(node, handles):
    mock("fault", node.folder, "nvmlDeviceGetName", "--delay", "600")
    call = threading.Thread(target=pynvml.nvmlDeviceGetName, args=handles[:1], daemon=True)
    call.start()
    call.join(0.1)
    assert call.is_alive()
    mock("fault", node.folder, "--clear")
    call.join(10)
    assert not call.is_alive()


def test_a_reboot_ends_volatile_state_and_only_ampere_keeps_mig_mode(tmp_path):
    node = MockNode.create(tmp_path, {"a100": 1, "h100": 1})
    boot_id = tmp_path / "proc/sys/kernel/random/boot_id"
    first_boot = boot_id.read_text()
    for gpu in node.show()["gpus"]:
        node.mig(gpu["uuid"])
        node.lose(gpu["uuid"])
    mock("reboot", tmp_path)
    after = [(gpu["migMode"], gpu["lost"]) for gpu in node.show()["gpus"]]
    assert after == [("enabled", False), ("disabled", False)]
    assert boot_id.read_text() != first_boot


def test_a_function_that_the_mock_lacks_fails_as_on_an_old_driver(handles):
    with pytest.raises(pynvml.NVMLError_FunctionNotFound):
        pynvml.nvmlDeviceGetFanSpeed(handles[0])


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("create {new} --gpus h900=1", 1, "use a100, a100-80gb, h100"),
        ("create {new} --gpus h100", 2, "not MODEL=N"),
        ("create {new} --gpus h100=999999", 1, "at most 254"),
        ("create {node} --gpus h100=1", 1, "is not empty"),
        ("show {new}", 1, "is no mock node"),
        ("lose {node} GPU-x", 1, "has no GPU 'GPU-x'"),
        ("fault {node} nvmlDeviceGetUuid --error UNKNOWN", 1, "no NVML function"),
        ("fault {node} nvmlInit --error BROKEN", 1, "GPU_IS_LOST"),
        ("fault {node} nvmlInit --delay nan", 1, "needs an error, or a delay"),
        ("fault {node} nvmlInit --clear", 2, "--clear alone"),
    ],
)
def test_a_wrong_command_says_what_to_do_and_changes_nothing(
    node, folder, command, status, complaint
):
    before = (node.folder / "state.json").read_text()
    words = command.format(new=folder / "new", node=node.folder).split()
    assert complaint in mock(*words, status=status)
    assert (node.folder / "state.json").read_text() == before
    assert not (folder / "new").exists()


@pytest.mark.parametrize(("code", "action"), [(13, 0), (94, 0), (119, 1), (48, 4), (200, 0)])
def test_an_xid_reaches_only_earlier_listeners_and_sets_its_recovery_action(
    node, handles, code, action
):
    def listen():
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handles[1], pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    uuid, early = pynvml.nvmlDeviceGetUUID(handles[1]), listen()
    mock("xid", node.folder, uuid, code)
    event = pynvml.nvmlEventSetWait_v2(early, 0)
    assert (pynvml.nvmlDeviceGetUUID(event.device), event.eventData) == (uuid, code)
    for events in (early, listen()):
        with pytest.raises(pynvml.NVMLError_Timeout):
            pynvml.nvmlEventSetWait_v2(events, 0)
    assert pynvml.nvmlDeviceGetFieldValues(handles[1], [230])[0].value.uiVal == action


def test_a_gpu_is_open_from_its_first_use_to_the_end_of_the_session(node):
    first, second = (gpu["uuid"] for gpu in node.show()["gpus"][:2])
    with node.as_nvml():
        pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH)
        pynvml.nvmlDeviceGetHandleByIndex(0)
        assert "in use" in mock("reset", node.folder, first, "--strict", status=1)
        mock("reset", node.folder, second, "--strict")
        pynvml.nvmlShutdown()
        mock("reset", node.folder, first, "--strict")


def test_creators_at_once_with_exist_ok_get_one_node(folder):
    def create(_):
        return MockNode.create(folder / "shared", {"h100": 2}, exist_ok=True).show()

    with futures.ThreadPoolExecutor() as threads:
        first, *others = threads.map(create, range(4))
    assert others == [first] * 3
