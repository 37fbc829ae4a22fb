"""What pynvml holds in place of `libnvidia-ml`: symbols, sessions and injected faults."""

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from gpu_dra import nvml
from gpu_dra.mock import functions
from gpu_dra.mock.functions import Failure
from gpu_dra.mock.state import Fault, State, StateFile

_POLL_SECONDS = 0.02


def plain_name(symbol: str) -> str:
    """The name that faults go by."""
    return re.sub(r"(_v\d+|(?<=^nvmlInit)WithFlags)$", "", symbol)


class Library:
    def __init__(self, file: StateFile) -> None:
        self._file = file
        self._sessions_guard = threading.Lock()
        self._sessions = 0

    def __getattr__(self, symbol: str) -> Callable[..., object]:
        """As with `ctypes.CDLL`, a missing symbol raises AttributeError."""
        if symbol == "nvmlErrorString":
            return lambda code: f"NVML error {code}".encode()
        if symbol == "nvmlInitWithFlags":
            body: Callable[..., None] = self._init
        elif symbol == "nvmlShutdown":
            body = self._shutdown
        elif symbol in functions.ON_SYSTEM:
            body = functools.partial(self._on_system, functions.ON_SYSTEM[symbol])
        elif symbol in functions.ON_GPU:
            body = functools.partial(self._on_gpu, functions.ON_GPU[symbol])
        elif symbol in functions.LOOKUPS:
            body = functools.partial(self._look_up, functions.LOOKUPS[symbol])
        else:
            raise AttributeError(symbol)
        name = plain_name(symbol)

        def call(*arguments: Any) -> int:
            try:
                if not self._sessions and name != "nvmlInit":
                    raise Failure("UNINITIALIZED")
                body(name, self._file.read(), *(getattr(a, "_obj", a) for a in arguments))
            except Failure as failure:
                return nvml.ERROR_CODES[str(failure)]
            return 0

        return call

    def _init(self, name: str, state: State, flags: object) -> None:
        self._suffer_faults(name, state, None)
        with self._sessions_guard:
            self._sessions += 1

    def _shutdown(self, name: str, state: State) -> None:
        self._suffer_faults(name, state, None)
        with self._sessions_guard:
            self._sessions -= 1

    def _on_system(self, body: Callable[..., None], name: str, state: State, *rest: Any) -> None:
        self._suffer_faults(name, state, None)
        body(state.hardware, *rest)

    def _on_gpu(
        self, body: Callable[..., None], name: str, state: State, handle: Any, *rest: Any
    ) -> None:
        index = functions.index_of_handle(state.hardware, handle)
        self._reach(name, state, index)
        body(state.hardware.gpus[index], *rest)

    def _look_up(
        self, find: Callable[..., int], name: str, state: State, key: Any, handle: Any
    ) -> None:
        index = find(state.hardware, key)
        self._reach(name, state, index)
        functions.fill_handle(handle, index)

    def _reach(self, name: str, state: State, index: int) -> None:
        gpu = state.hardware.gpus[index]
        self._suffer_faults(name, state, gpu.uuid)
        if gpu.lost:
            raise Failure("GPU_IS_LOST")

    def _suffer_faults(self, name: str, state: State, gpu_uuid: str | None) -> None:
        for fault in state.faults:
            if fault.function == name and fault.gpu in (None, gpu_uuid) and self._use_up(fault):
                end = time.monotonic() + fault.delay
                while (left := end - time.monotonic()) > 0 and self._is_set(fault):
                    time.sleep(min(left, _POLL_SECONDS))
                if fault.error:
                    raise Failure(fault.error)

    def _use_up(self, fault: Fault) -> bool:
        if fault.times is None:
            return True
        if fault.times > 0:
            with self._file.edit() as state:
                for current in state.faults:
                    if current.id == fault.id and current.times:
                        current.times -= 1
                        return True
        return False

    def _is_set(self, fault: Fault) -> bool:
        """Clearing the faults also ends a delay that has begun."""
        return any(current.id == fault.id for current in self._file.read().faults)
