"""A mock node's hardware and injected faults, in one file that any process can change."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from gpu_cdi import atomic, marks
from gpu_dra.errors import PluginError
from gpu_dra.mock.models import MODELS, Model

_TICK_NANOSECONDS = 100_000_000
_EVENTS_KEPT = 256

Mode = Literal["disabled", "enabled"]


class ComputeInstance(msgspec.Struct, rename="camel"):
    id: int
    uuid: str
    compute_slices: int
    multiprocessors: int
    processes: int = 0


class Instance(msgspec.Struct, rename="camel"):
    """A GPU instance. Its place is in memory slices."""

    id: int
    profile: str
    profile_id: int
    start: int
    size: int
    compute_instances: list[ComputeInstance] = []


class Gpu(msgspec.Struct, rename="camel"):
    model: str
    uuid: str
    minor: int
    pci_address: str
    nvlink: int | None = None
    """GPUs with the same number are peers."""
    cluster: str | None = None
    clique: int = 0
    driver: str | None = "nvidia"
    persistence_mode: bool = True
    lost: bool = False
    recovery_action: int = 0
    uncorrected_ecc: int = 0
    remap_failed: bool = False
    processes: int = 0
    mig_mode: Mode = "disabled"
    pending_mig_mode: Mode = "disabled"
    compute_mode: str = "default"
    time_slice: str = "default"
    instances: list[Instance] = []

    @property
    def specs(self) -> Model:
        return MODELS[self.model]

    @property
    def mig_devices(self) -> list[tuple[Instance, ComputeInstance]]:
        return [(gi, ci) for gi in self.instances for ci in gi.compute_instances]

    @property
    def is_busy(self) -> bool:
        return bool(self.processes or any(ci.processes for _, ci in self.mig_devices))


class Hardware(msgspec.Struct, rename="camel"):
    driver_version: str
    cuda_version: int
    gpus: list[Gpu]
    """In the order of their addresses."""

    @property
    def on_nvidia(self) -> list[Gpu]:
        """In the order of NVML's indices."""
        return [gpu for gpu in self.gpus if gpu.driver == "nvidia"]

    def gpu(self, uuid: str) -> Gpu:
        for gpu in self.gpus:
            if gpu.uuid == uuid:
                return gpu
        raise PluginError(f"the mock node has no GPU {uuid!r}; gpu-dra mock show lists the UUIDs")

    def device(self, uuid: str) -> tuple[Gpu, tuple[Instance, ComputeInstance] | None]:
        """By the UUID of a GPU or of a MIG device."""
        for gpu in self.gpus:
            for instances in gpu.mig_devices:
                if instances[1].uuid == uuid:
                    return gpu, instances
        return self.gpu(uuid), None


class Fault(msgspec.Struct):
    id: str
    function: str
    error: str | None
    delay: float
    gpu: str | None
    times: int | None


class Event(msgspec.Struct):
    number: int
    """Counts up, so that each listener knows which it has heard."""
    gpu: str
    xid: int | None
    """None for a change of the MIG layout."""
    instance_ids: tuple[int, int] | None


class State(msgspec.Struct):
    hardware: Hardware
    faults: list[Fault] = []
    events: list[Event] = []
    """The latest ones."""
    event_count: int = 0
    reset_at: dict[str, float] = {}
    """By UUID, the time from which a GPU's energy counts."""
    minors_at_boot: dict[str, int] = {}
    """By UUID, of the GPUs that a rebind has given another."""

    def announce(
        self, gpu: Gpu, xid: int | None = None, instance_ids: tuple[int, int] | None = None
    ) -> None:
        self.event_count += 1
        event = Event(self.event_count, gpu.uuid, xid, instance_ids)
        self.events = [*self.events[-_EVENTS_KEPT:], event]


class StateFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self._name = str(self.path)
        self._last: tuple[marks.Mark, bytes, State] | None = None

    def read(self) -> State:
        """Shared between callers until the file changes, so not to be modified."""
        now, mark, last = time.time_ns(), marks.of(self._name), self._last
        if last and mark and last[0] == mark:
            return last[2]
        content = atomic.read(self._name)
        state = last[2] if last and last[1] == content else self._decode(content)
        # Within one tick of the file system's clock, another version could get the same mark.
        is_settled = mark is not None and now - mark[2] > _TICK_NANOSECONDS
        self._last = mark if is_settled else None, content, state
        return state

    def write(self, state: State) -> None:
        atomic.write(self.path, msgspec.json.encode(state))

    @contextlib.contextmanager
    def edit(self) -> Iterator[State]:
        with self.locked():
            state = self._decode(self.path.read_bytes())
            yield state
            self.write(state)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _decode(self, content: bytes) -> State:
        try:
            return msgspec.json.decode(content, type=State)
        except msgspec.DecodeError as error:
            raise PluginError(f"{self.path} is damaged ({error}); create the node anew") from error
