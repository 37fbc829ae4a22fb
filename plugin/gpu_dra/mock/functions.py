"""NVML's C functions, answered from a mock node's hardware.

Each takes the hardware, or the GPU if its first C argument is a device handle, and then the other
arguments as pynvml passes them, with `byref` taken off.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_dra.mock.state import Gpu, Hardware

F = TypeVar("F", bound=Callable[..., None])

_NVIDIA_BRAND = 14
_NVIDIA_VENDOR = 0x10DE
_FIRST_HANDLE = 0x1000

ON_SYSTEM: dict[str, Callable[..., None]] = {}
ON_GPU: dict[str, Callable[..., None]] = {}
# These take one argument that names a GPU, and give its handle.
LOOKUPS: dict[str, Callable[[Hardware, Any], int]] = {}


class Failure(Exception):
    """Ends a call with NVML's code of this name."""


def _named(table: dict[str, Callable[..., None]], *symbols: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(symbols, function))
        return function

    return register


def fill_handle(handle: Any, index: int) -> None:
    ctypes.c_void_p.from_buffer(handle).value = _FIRST_HANDLE + index


def index_of_handle(hardware: Hardware, handle: Any) -> int:
    return _valid_index(hardware, (ctypes.c_void_p.from_buffer(handle).value or 0) - _FIRST_HANDLE)


def _valid_index(hardware: Hardware, index: int) -> int:
    if not 0 <= index < len(hardware.gpus):
        raise Failure("INVALID_ARGUMENT")
    return index


def _index_of_uuid(hardware: Hardware, uuid: Any) -> int:
    for index, gpu in enumerate(hardware.gpus):
        if gpu.uuid.encode() == uuid.value:
            return index
    raise Failure("NOT_FOUND")


LOOKUPS["nvmlDeviceGetHandleByIndex_v2"] = lambda hardware, i: _valid_index(hardware, i.value)
LOOKUPS["nvmlDeviceGetHandleByUUID"] = _index_of_uuid


def _fill_string(buffer: Any, size: Any, text: str) -> None:
    if len(text) >= size.value:
        raise Failure("INSUFFICIENT_SIZE")
    buffer.value = text.encode()


@_named(ON_SYSTEM, "nvmlSystemGetDriverVersion")
def _driver_version(hardware: Hardware, buffer: Any, size: Any) -> None:
    _fill_string(buffer, size, hardware.driver_version)


@_named(ON_SYSTEM, "nvmlSystemGetCudaDriverVersion", "nvmlSystemGetCudaDriverVersion_v2")
def _cuda_version(hardware: Hardware, version: Any) -> None:
    version.value = hardware.cuda_version


@_named(ON_SYSTEM, "nvmlDeviceGetCount_v2")
def _count(hardware: Hardware, count: Any) -> None:
    count.value = len(hardware.gpus)  # Lost ones too.


@_named(ON_GPU, "nvmlDeviceGetUUID")
def _uuid(gpu: Gpu, buffer: Any, size: Any) -> None:
    _fill_string(buffer, size, gpu.uuid)


@_named(ON_GPU, "nvmlDeviceGetName")
def _name(gpu: Gpu, buffer: Any, size: Any) -> None:
    _fill_string(buffer, size, gpu.specs.name)


@_named(ON_GPU, "nvmlDeviceGetMinorNumber")
def _minor(gpu: Gpu, minor: Any) -> None:
    minor.value = gpu.minor


@_named(ON_GPU, "nvmlDeviceGetBrand")
def _brand(gpu: Gpu, brand: Any) -> None:
    brand.value = _NVIDIA_BRAND


@_named(ON_GPU, "nvmlDeviceGetArchitecture")
def _architecture(gpu: Gpu, architecture: Any) -> None:
    architecture.value = gpu.specs.architecture


@_named(ON_GPU, "nvmlDeviceGetCudaComputeCapability")
def _compute_capability(gpu: Gpu, major: Any, minor: Any) -> None:
    major.value, minor.value = gpu.specs.compute_capability


@_named(ON_GPU, "nvmlDeviceGetAddressingMode")
def _addressing_mode(gpu: Gpu, mode: Any) -> None:
    mode.value = gpu.specs.addressing_mode


@_named(ON_GPU, "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2")
def _memory(gpu: Gpu, memory: Any) -> None:
    memory.total = memory.free = gpu.specs.memory_mib << 20


@_named(ON_GPU, "nvmlDeviceGetPciInfo_v3")
def _pci(gpu: Gpu, info: Any) -> None:
    info.busId = f"0000{gpu.pci_address.upper()}"
    info.busIdLegacy = gpu.pci_address.upper()
    info.domain, info.bus, info.device = (int(n, 16) for n in gpu.pci_address[:-2].split(":"))
    info.pciDeviceId = gpu.specs.pci_device << 16 | _NVIDIA_VENDOR


@_named(ON_GPU, "nvmlDeviceGetMigMode")
def _mig_mode(gpu: Gpu, current: Any, pending: Any) -> None:
    if not gpu.specs.mig:
        raise Failure("NOT_SUPPORTED")
    current.value = pending.value = int(gpu.mig_mode == "enabled")
