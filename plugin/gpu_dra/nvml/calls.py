"""One NVML call, and its errors."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from gpu_dra.errors import PassingError, PluginError

# A thread sets this to time its calls one by one.
before_each_call = contextvars.ContextVar[Callable[[], object]]("hook", default=lambda: None)

ERROR_CODES: Mapping[str, int] = {
    name.removeprefix("NVML_ERROR_"): code
    for name, code in vars(pynvml).items()
    if name.startswith("NVML_ERROR_")
}
_ERROR_NAMES = {code: name for name, code in ERROR_CODES.items()}
_PASSING = {"TIMEOUT", "IN_USE", "NOT_READY"}
UNSUPPORTED = frozenset({"NOT_SUPPORTED", "FUNCTION_NOT_FOUND"})
_ADVICE = {
    "IN_USE": "end the processes that use it, such as a monitor",
    "INSUFFICIENT_RESOURCES": "another instance is in its way; delete the pod",
    "NO_PERMISSION": "run the plugin privileged",
    "RESET_REQUIRED": "reset the GPU",
}


class NvmlError(PluginError):
    def __init__(self, function: str, code: str) -> None:
        super().__init__(f"{function} failed with {code}")
        self.code = code

    def explained(self, action: str) -> PluginError:
        """For a change that was refused."""
        advice = _ADVICE.get(self.code, "check the GPU with nvidia-smi on the node")
        kind = PassingError if isinstance(self, PassingError) else PluginError
        return kind(f"cannot {action}: {self}; {advice}")


class BusyError(NvmlError, PassingError):
    pass


def is_function(name: str) -> bool:
    return name.startswith("nvml") and callable(getattr(pynvml, name, None))


def failure(function: Callable[..., Any], number: int) -> NvmlError:
    code = _ERROR_NAMES.get(number, f"code {number}")
    return (BusyError if code in _PASSING else NvmlError)(function.__name__, code)


def call(function: Callable[..., Any], *arguments: object) -> Any:
    before_each_call.get()()
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        raise failure(function, error.value) from None
    except UnicodeDecodeError:  # pynvml decodes whatever is in the buffer.
        raise NvmlError(function.__name__, "a text that is not UTF-8") from None


def optional(
    function: Callable[..., Any], *arguments: object, absent: frozenset[str] = UNSUPPORTED
) -> Any:
    try:
        return call(function, *arguments)
    except NvmlError as error:
        if error.code in absent:
            return None
        raise
