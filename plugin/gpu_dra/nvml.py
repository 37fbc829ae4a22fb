"""NVML with types. The only module that imports pynvml.

Any call can block for long and none can be cancelled, so `devices.lane` makes the ones on a GPU.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from gpu_dra.errors import PassingError, PluginError

ERROR_CODES: Mapping[str, int] = {
    name.removeprefix("NVML_ERROR_"): code
    for name, code in vars(pynvml).items()
    if name.startswith("NVML_ERROR_")
}
_ERROR_NAMES = {code: name for name, code in ERROR_CODES.items()}
_PASSING = {"TIMEOUT", "IN_USE", "NOT_READY"}
_UNSUPPORTED = {"NOT_SUPPORTED", "FUNCTION_NOT_FOUND"}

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


def init() -> None:
    _call(pynvml.nvmlInitWithFlags, pynvml.NVML_INIT_FLAG_NO_GPUS)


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


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        code = _ERROR_NAMES.get(error.value, f"code {error.value}")
        raise (BusyError if code in _PASSING else NvmlError)(function.__name__, code) from None


def _optional(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return _call(function, *arguments)
    except NvmlError as error:
        if error.code in _UNSUPPORTED:
            return None
        raise
