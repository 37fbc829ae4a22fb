"""What pynvml holds in place of `libnvidia-ml`: symbols, handles and events.

As in the real one, a session knows the GPUs and the driver that were there at its start, and
keeps each GPU open from its first use.
"""

import ctypes
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gpu_dra import nvml
from gpu_dra.mock import faults, functions, handles, layout, mig_functions, openers
from gpu_dra.mock.doorbell import Doorbell
from gpu_dra.mock.functions import Failure
from gpu_dra.mock.handles import Ref
from gpu_dra.mock.state import Gpu, Hardware, StateFile

_NO_ATTACH = 2
_NVLINK = 2
_PEER_NOT_SUPPORTED = 5
_ON_GPU = ("nvmlDevice", "nvmlGpuInstance", "nvmlComputeInstance")
_IDLE_MILLIWATTS = 70_000


@dataclasses.dataclass
class _EventSet:
    doorbell: Doorbell
    heard: dict[int, int] = dataclasses.field(default_factory=dict)
    """By a GPU's index, the number of the last event that need not be delivered."""
    kinds: int = 0


@dataclasses.dataclass
class _Session:
    hardware: Hardware
    opened: openers.Opened
    users: int = 0
    event_sets: list[_EventSet] = dataclasses.field(default_factory=list)


class Library:
    def __init__(self, file: StateFile) -> None:
        self._file = file
        self._guard = threading.Lock()
        self._current: _Session | None = None
        self._bodies: dict[str, Callable[..., None]] = {
            "nvmlInitWithFlags": self._init,
            "nvmlShutdown": self._shutdown,
            "nvmlSystemGetDriverVersion": self._driver_version,
            "nvmlSystemGetCudaDriverVersion": self._cuda_version,
            "nvmlSystemGetCudaDriverVersion_v2": self._cuda_version,
            "nvmlDeviceGetCount_v2": self._count,
            "nvmlDeviceGetHandleByIndex_v2": self._handle_by_index,
            "nvmlDeviceGetHandleByUUID": self._handle_by_uuid,
            "nvmlDeviceGetTotalEnergyConsumption": self._energy,
            "nvmlDeviceSetComputeMode": self._set_compute_mode,
            "nvmlDeviceGetP2PStatus": self._peer_status,
            "nvmlEventSetCreate": self._create_event_set,
            "nvmlDeviceRegisterEvents": self._register_events,
            "nvmlEventSetWait_v2": self._wait_for_event,
            "nvmlEventSetFree": self._free_event_set,
        }
        for table, way in (
            (functions.ON_GPU, self._on_gpu),
            (mig_functions.READING, self._on_instance),
            (mig_functions.CHANGING, self._change_layout),
        ):
            self._bodies |= {symbol: functools.partial(way, body) for symbol, body in table.items()}

    def __getattr__(self, symbol: str) -> Callable[..., object]:
        """As with `ctypes.CDLL`, a missing symbol raises AttributeError."""
        if symbol == "nvmlErrorString":
            return lambda code: f"NVML error {code}".encode()
        if symbol not in self._bodies:
            raise AttributeError(symbol)
        body, name = self._bodies[symbol], faults.plain_name(symbol)
        is_on_gpu = name.startswith(_ON_GPU) and name != "nvmlDeviceGetCount"

        def call(*arguments: Any) -> int:
            values = [getattr(argument, "_obj", argument) for argument in arguments]
            try:
                if is_on_gpu:
                    body(name, *values)
                else:
                    faults.suffer(self._file, self._file.read(), name, None)
                    body(*values)
            except Failure as failure:
                return nvml.ERROR_CODES[str(failure)]
            return 0

        return call

    @property
    def _session(self) -> _Session:
        if (session := self._current) is None:
            raise Failure("UNINITIALIZED")
        return session

    def _init(self, flags: int) -> None:
        with self._guard:
            if self._current is None:
                opened = openers.Opened(self._file.path.parent)
                with self._file.locked():  # So that it agrees with the node's other files.
                    hardware = self._file.read().hardware
                    self._current = _Session(replace(hardware, gpus=hardware.on_nvidia), opened)
            self._current.users += 1
            for gpu in () if flags & _NO_ATTACH else self._current.hardware.gpus:
                self._current.opened.add(gpu.uuid)

    def _shutdown(self) -> None:
        with self._guard:
            self._session.users -= 1
            if not self._session.users:
                self._session.opened.close()
                self._current = None

    def _driver_version(self, buffer: Any, size: Any) -> None:
        functions.fill_string(buffer, size, self._session.hardware.driver_version)

    def _cuda_version(self, version: Any) -> None:
        version.value = self._session.hardware.cuda_version

    def _count(self, count: Any) -> None:
        count.value = len(self._session.hardware.gpus)  # Lost ones too.

    def _handle_by_index(self, name: str, index: Any, handle: Any) -> None:
        self._session.opened.add(self._reach(name, index.value).uuid)
        handles.write(handle, Ref(index.value))

    def _handle_by_uuid(self, name: str, uuid: Any, handle: Any) -> None:
        for index, gpu in enumerate(self._session.hardware.gpus):
            if gpu.uuid.encode() == uuid.value:
                return self._handle_by_index(name, ctypes.c_uint(index), handle)
        raise Failure("NOT_FOUND")

    def _on_gpu(self, body: Callable[..., None], name: str, handle: Any, *rest: Any) -> None:
        body(self._reach(name, _number(handle)), *rest)

    def _on_instance(self, body: Callable[..., None], name: str, handle: Any, *rest: Any) -> None:
        ref = handles.read(handle)
        body(self._reach(name, ref.number), ref, *rest)

    def _change_layout(self, body: Callable[..., None], name: str, handle: Any, *rest: Any) -> None:
        ref = handles.read(handle)
        with layout.changing(self._file, self._reach(name, ref.number).uuid) as (_, gpu):
            body(gpu, ref, *rest)

    def _set_compute_mode(self, name: str, handle: Any, mode: Any) -> None:
        uuid = self._reach(name, _number(handle)).uuid
        with self._file.edit() as state:
            state.hardware.gpu(uuid).compute_mode = functions.COMPUTE_MODES[mode.value]

    def _peer_status(self, name: str, handle: Any, peer: Any, kind: int, status: Any) -> None:
        one, other = self._reach(name, _number(handle)), self._reach(name, _number(peer))
        is_linked = one.nvlink is not None and one.nvlink == other.nvlink
        status.value = 0 if is_linked or kind != _NVLINK else _PEER_NOT_SUPPORTED

    def _energy(self, name: str, handle: Any, millijoules: Any) -> None:
        since = self._file.read().reset_at[self._reach(name, _number(handle)).uuid]
        millijoules.value = max(0, int((time.time() - since) * _IDLE_MILLIWATTS))

    def _reach(self, name: str, index: int) -> Gpu:
        """The GPU as it is now."""
        gpus = self._session.hardware.gpus
        if not 0 <= index < len(gpus):
            raise Failure("INVALID_ARGUMENT")
        state = faults.suffer(self._file, self._file.read(), name, gpus[index].uuid)
        for gpu in state.hardware.gpus:
            if gpu.uuid == gpus[index].uuid and not gpu.lost and gpu.driver == "nvidia":
                return gpu
        raise Failure("GPU_IS_LOST")

    def _create_event_set(self, event_set: Any) -> None:
        with self._guard:
            handles.write(event_set, Ref(len(self._session.event_sets)))
            self._session.event_sets.append(_EventSet(Doorbell(self._file.path.parent)))

    def _register_events(self, name: str, handle: Any, kinds: Any, event_set: Any) -> None:
        self._reach(name, _number(handle))
        if kinds.value & ~functions.SUPPORTED_EVENTS:
            raise Failure("NOT_SUPPORTED")
        listener = self._session.event_sets[_number(event_set)]
        listener.kinds |= kinds.value
        listener.heard.setdefault(_number(handle), self._file.read().event_count)

    def _wait_for_event(self, event_set: Any, data: Any, milliseconds: Any) -> None:
        session, end = self._session, time.monotonic() + milliseconds.value / 1000
        waited_on = session.event_sets[_number(event_set)]
        heard = waited_on.heard
        while True:
            state = self._file.read()
            indices = {session.hardware.gpus[index].uuid: index for index in list(heard)}
            for event in state.events:
                if event.gpu in indices and event.number > heard[index := indices[event.gpu]]:
                    heard[index] = event.number
                    kind = functions.MIG_EVENT if event.xid is None else functions.XID_EVENT
                    if kind & waited_on.kinds:
                        handles.write(data.device, Ref(index))
                        data.eventType, data.eventData = kind, event.xid or 0
                        ids = event.instance_ids or (functions.NO_INSTANCE,) * 2
                        data.gpuInstanceId, data.computeInstanceId = ids
                        return
            if indices.keys() - {gpu.uuid for gpu in state.hardware.on_nvidia if not gpu.lost}:
                raise Failure("GPU_IS_LOST")
            if (left := end - time.monotonic()) <= 0:
                raise Failure("TIMEOUT")
            waited_on.doorbell.wait(left)

    def _free_event_set(self, event_set: Any) -> None:
        self._session.event_sets[_number(event_set)].heard.clear()


def _number(handle: Any) -> int:
    return handles.read(handle).number
