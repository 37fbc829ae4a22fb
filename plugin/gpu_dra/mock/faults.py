"""Injected faults, as an NVML call meets them."""

import re
import time

from gpu_dra.mock.functions import Failure
from gpu_dra.mock.state import Fault, State, StateFile

_POLL_SECONDS = 0.02


def plain_name(symbol: str) -> str:
    """The name that faults go by."""
    return re.sub(r"(_v\d+|(?<=^nvmlInit)WithFlags)$", "", symbol)


def suffer(file: StateFile, state: State, function: str, gpu_uuid: str | None) -> State:
    """Wait and fail as the faults say. Gives the state as it is afterwards."""
    for fault in state.faults:
        if fault.function == function and fault.gpu in (None, gpu_uuid) and _use_up(file, fault):
            end = time.monotonic() + fault.delay
            # Clearing the faults also ends a delay that has begun.
            while (left := end - time.monotonic()) > 0 and _find(state, fault):
                time.sleep(min(left, _POLL_SECONDS))
                state = file.read()
            if fault.error:
                raise Failure(fault.error)
    return state


def _use_up(file: StateFile, fault: Fault) -> bool:
    if not fault.times:
        return fault.times is None
    with file.edit() as state:
        if (current := _find(state, fault)) and current.times:
            current.times -= 1
            return True
    return False


def _find(state: State, fault: Fault) -> Fault | None:
    return next((current for current in state.faults if current.id == fault.id), None)
