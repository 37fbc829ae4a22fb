"""NVML with types. The only module that imports pynvml.

Any call can block for long and none can be cancelled, so `devices.lane` makes the ones on a GPU.
"""

import contextvars
import ctypes
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import pynvml

from gpu_dra.errors import PassingError, PluginError

T = TypeVar("T")

# A thread sets this to time its calls one by one.
before_each_call = contextvars.ContextVar[Callable[[], object]]("hook", default=lambda: None)

ERROR_CODES: Mapping[str, int] = {
    name.removeprefix("NVML_ERROR_"): code
    for name, code in vars(pynvml).items()
    if name.startswith("NVML_ERROR_")
}
_ERROR_NAMES = {code: name for name, code in ERROR_CODES.items()}
_PASSING = {"TIMEOUT", "IN_USE", "NOT_READY"}
_UNSUPPORTED = frozenset({"NOT_SUPPORTED", "FUNCTION_NOT_FOUND"})
_EVENT_KINDS = (
    pynvml.nvmlEventTypeXidCriticalError
    | pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
_UNWATCHED_SECONDS = 0.1

# Spelled as NVIDIA's Go plugin publishes them, because selectors compare these strings.
_BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}


class NvmlError(PluginError):
    def __init__(self, function: str, code: str) -> None:
        super().__init__(f"{function} failed with {code}")
        self.code = code


class BusyError(NvmlError, PassingError):
    pass


@dataclasses.dataclass(frozen=True)
class Versions:
    driver: str
    """As in the libraries' file names, leading zeros included."""
    cuda: tuple[int, int]


def use_library(library: object) -> None:
    """Make pynvml call this `ctypes.CDLL` or a stand-in. It has no option for a path."""
    pynvml.nvmlLib = library
    pynvml._nvmlGetFunctionPointer_cache.clear()


def is_function(name: str) -> bool:
    return name.startswith("nvml") and callable(getattr(pynvml, name, None))


def init(*, attach: bool = True) -> None:
    """Without `attach`, a GPU is opened only when its handle is asked for."""
    lazily = 0 if attach else pynvml.NVML_INIT_FLAG_NO_ATTACH
    _call(pynvml.nvmlInitWithFlags, pynvml.NVML_INIT_FLAG_NO_GPUS | lazily)


def shutdown() -> None:
    _call(pynvml.nvmlShutdown)


def versions() -> Versions:
    cuda = _call(pynvml.nvmlSystemGetCudaDriverVersion)
    return Versions(_call(pynvml.nvmlSystemGetDriverVersion), (cuda // 1000, cuda % 1000 // 10))


def gpu_count() -> int:
    return int(_call(pynvml.nvmlDeviceGetCount))


class Handle:
    """One physical GPU. A method returns None where the GPU or the driver lacks the feature."""

    def __init__(self, index: int) -> None:
        self._handle = _call(pynvml.nvmlDeviceGetHandleByIndex, index)

    def uuid(self) -> str:
        return str(_call(pynvml.nvmlDeviceGetUUID, self._handle))

    def product_name(self) -> str:
        return str(_call(pynvml.nvmlDeviceGetName, self._handle))

    def minor(self) -> int:
        return int(_call(pynvml.nvmlDeviceGetMinorNumber, self._handle))

    def pci_bus_id(self) -> str:
        return str(_call(pynvml.nvmlDeviceGetPciInfo, self._handle).busId)

    def brand(self) -> str:
        return _BRANDS.get(_optional(pynvml.nvmlDeviceGetBrand, self._handle), "Unknown")

    def architecture(self) -> str:
        code = _optional(pynvml.nvmlDeviceGetArchitecture, self._handle)
        return _ARCHITECTURES.get(code, "Unknown")

    def compute_capability(self) -> tuple[int, int]:
        major, minor = _call(pynvml.nvmlDeviceGetCudaComputeCapability, self._handle)
        return major, minor

    def addressing_mode(self) -> str | None:
        return _ADDRESSING_MODES.get(_optional(pynvml.nvmlDeviceGetAddressingMode, self._handle))

    def memory_bytes(self) -> int | None:
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return None if memory is None else int(memory.total)

    def in_mig_mode(self) -> bool:
        modes = _optional(pynvml.nvmlDeviceGetMigMode, self._handle)
        return modes is not None and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE

    def recovery_action(self) -> int | None:
        field = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        values = _vital(pynvml.nvmlDeviceGetFieldValues, self._handle, [field])
        # A field that failed looks like zero, which would mean that all is well.
        if values is None or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return int(values[0].value.uiVal)

    def uncorrected_ecc(self) -> int | None:
        """Since the last reset. The count over the GPU's life is no fault by itself."""
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        count: int | None = _vital(pynvml.nvmlDeviceGetTotalEccErrors, self._handle, *kind)
        return count

    def remap_failed(self) -> bool | None:
        rows = _vital(pynvml.nvmlDeviceGetRemappedRows, self._handle)
        return None if rows is None else bool(rows[3])

    def energy_since_reset(self) -> int | None:
        """None without persistence mode, where the count also restarts when the GPU is idle."""
        if not _vital(pynvml.nvmlDeviceGetPersistenceMode, self._handle):
            return None
        energy: int | None = _vital(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return energy

    def has_processes(self) -> bool:
        return any(
            _optional(function, self._handle)
            for function in (
                pynvml.nvmlDeviceGetComputeRunningProcesses,
                pynvml.nvmlDeviceGetGraphicsRunningProcesses,
            )
        )


@dataclasses.dataclass(frozen=True)
class Event(Generic[T]):
    source: T | None
    xid: int | None
    """None for other news, such as an ECC error or a new recovery action."""


class EventSet(Generic[T]):
    """The events of several GPUs. Each comes with the value that its GPU is watched under."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._set: Any = None
        # By the handle's address, as a GPU that has just failed may not tell its UUID.
        self._sources: dict[int | None, T] = {}

    def watch(self, index: int, source: T) -> None:
        """Only later events are delivered. A second call replaces the value."""
        handle = _call(pynvml.nvmlDeviceGetHandleByIndex, index)
        if _address(handle) not in self._sources:
            # One unsupported kind would fail them all.
            kinds = _EVENT_KINDS & _call(pynvml.nvmlDeviceGetSupportedEventTypes, handle)
            with self._guard:
                self._set = self._set or _call(pynvml.nvmlEventSetCreate)
            _call(pynvml.nvmlDeviceRegisterEvents, handle, kinds, self._set)
        self._sources[_address(handle)] = source

    def wait(self, seconds: float) -> Event[T] | None:
        if not self._sources:
            time.sleep(min(seconds, _UNWATCHED_SECONDS))
            return None
        try:
            data = _call(pynvml.nvmlEventSetWait_v2, self._set, int(seconds * 1000))
        except NvmlError as error:
            if error.code == "TIMEOUT":
                return None
            raise
        is_xid = data.eventType == pynvml.nvmlEventTypeXidCriticalError
        return Event(self._sources.get(_address(data.device)), data.eventData if is_xid else None)

    def free(self) -> None:
        if self._set:
            _call(pynvml.nvmlEventSetFree, self._set)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    before_each_call.get()()
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        code = _ERROR_NAMES.get(error.value, f"code {error.value}")
        raise (BusyError if code in _PASSING else NvmlError)(function.__name__, code) from None


def _optional(
    function: Callable[..., Any], *arguments: object, absent: frozenset[str] = _UNSUPPORTED
) -> Any:
    try:
        return _call(function, *arguments)
    except NvmlError as error:
        if error.code in absent:
            return None
        raise


def _vital(function: Callable[..., Any], *arguments: object) -> Any:
    """A GPU that may not or cannot tell about its health is not sick for that."""
    absent = _UNSUPPORTED | {"NO_PERMISSION", "INVALID_ARGUMENT"}
    return _optional(function, *arguments, absent=absent)
