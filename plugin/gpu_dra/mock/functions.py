"""NVML's C functions that tell of one GPU, answered from a mock node's hardware.

Each takes the GPU in place of the handle, and then the other arguments as pynvml passes them,
with `byref` taken off.
"""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_dra import nvml
from gpu_dra.mock.state import Gpu

F = TypeVar("F", bound=Callable[..., None])

_NVIDIA_BRAND = 14
_NVIDIA_VENDOR = 0x10DE
_AMPERE = 7
_RECOVERY_ACTION_FIELD = 230
_UNSIGNED_INT = 1
_UNCORRECTED = 1
_FABRIC_COMPLETED = 3
XID_EVENT = 0x8
MIG_EVENT = 0x100
SUPPORTED_EVENTS = 0x1 | 0x2 | XID_EVENT | MIG_EVENT
NO_INSTANCE = 0xFFFFFFFF
COMPUTE_MODES = ("default", "exclusiveThread", "prohibited", "exclusiveProcess")

ON_GPU: dict[str, Callable[..., None]] = {}


class Failure(Exception):
    """Ends a call with NVML's code of this name."""


def registrar(table: dict[str, Callable[..., None]]) -> Callable[..., Callable[[F], F]]:
    """A decorator that enters a function under NVML's symbols for it."""

    def named(*symbols: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            table.update(dict.fromkeys(symbols, function))
            return function

        return register

    return named


_named = registrar(ON_GPU)


def fill_string(buffer: Any, size: Any, text: str) -> None:
    if len(text) >= size.value:
        raise Failure("INSUFFICIENT_SIZE")
    buffer.value = text.encode()


@_named("nvmlDeviceGetName")
def _name(gpu: Gpu, buffer: Any, size: Any) -> None:
    fill_string(buffer, size, gpu.specs.name)


@_named("nvmlDeviceGetMinorNumber")
def _minor(gpu: Gpu, minor: Any) -> None:
    minor.value = gpu.minor


@_named("nvmlDeviceGetBrand")
def _brand(gpu: Gpu, brand: Any) -> None:
    brand.value = _NVIDIA_BRAND


@_named("nvmlDeviceGetArchitecture")
def _architecture(gpu: Gpu, architecture: Any) -> None:
    architecture.value = gpu.specs.architecture


@_named("nvmlDeviceGetCudaComputeCapability")
def _compute_capability(gpu: Gpu, major: Any, minor: Any) -> None:
    major.value, minor.value = gpu.specs.compute_capability


@_named("nvmlDeviceGetAddressingMode")
def _addressing_mode(gpu: Gpu, mode: Any) -> None:
    mode.value = gpu.specs.addressing_mode


@_named("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2")
def _memory(gpu: Gpu, memory: Any) -> None:
    memory.total = memory.free = gpu.specs.memory_mib << 20


@_named("nvmlDeviceGetPciInfo_v3")
def _pci(gpu: Gpu, info: Any) -> None:
    info.busId = f"0000{gpu.pci_address.upper()}"
    info.busIdLegacy = gpu.pci_address.upper()
    info.domain, info.bus, info.device = (int(n, 16) for n in gpu.pci_address[:-2].split(":"))
    info.pciDeviceId = gpu.specs.pci_device << 16 | _NVIDIA_VENDOR


@_named("nvmlDeviceGetFieldValues")
def _field_values(gpu: Gpu, count: Any, values: Any) -> None:
    for field in values[: count.value]:
        if field.fieldId == _RECOVERY_ACTION_FIELD:
            field.valueType, field.value.uiVal = _UNSIGNED_INT, gpu.recovery_action
        else:  # The call succeeds, and the value looks like zero.
            field.nvmlReturn = nvml.ERROR_CODES["NOT_SUPPORTED"]


@_named("nvmlDeviceGetTotalEccErrors")
def _ecc_errors(gpu: Gpu, kind: Any, counter: Any, count: Any) -> None:
    # Like many healthy GPUs, each has had an error earlier in its life.
    count.value = gpu.uncorrected_ecc + counter.value if kind.value == _UNCORRECTED else 0


@_named("nvmlDeviceGetRemappedRows")
def _remapped_rows(
    gpu: Gpu, correctable: Any, uncorrectable: Any, pending: Any, failed: Any
) -> None:
    if gpu.specs.architecture < _AMPERE:
        raise Failure("NOT_SUPPORTED")
    failed.value = gpu.remap_failed


@_named("nvmlDeviceGetComputeMode")
def _compute_mode(gpu: Gpu, mode: Any) -> None:
    mode.value = COMPUTE_MODES.index(gpu.compute_mode)


@_named("nvmlDeviceGetPersistenceMode")
def _persistence_mode(gpu: Gpu, mode: Any) -> None:
    mode.value = gpu.persistence_mode


@_named("nvmlDeviceGetGpuFabricInfoV", "nvmlDeviceGetGpuFabricInfo")
def _fabric(gpu: Gpu, info: Any) -> None:
    if gpu.cluster is None:
        raise Failure("NOT_SUPPORTED")
    info.clusterUuid[:] = uuid.UUID(gpu.cluster).bytes
    info.cliqueId, info.state = gpu.clique, _FABRIC_COMPLETED


@_named("nvmlDeviceGetSupportedEventTypes")
def _supported_events(gpu: Gpu, kinds: Any) -> None:
    kinds.value = SUPPORTED_EVENTS


@_named("nvmlDeviceGetComputeRunningProcesses_v3")
def _compute_processes(gpu: Gpu, count: Any, processes: Any) -> None:
    places = [(NO_INSTANCE, NO_INSTANCE)] * gpu.processes
    places += [(gi.id, ci.id) for gi, ci in gpu.mig_devices for _ in range(ci.processes)]
    room, count.value = count.value, len(places)
    if room < len(places):
        raise Failure("INSUFFICIENT_SIZE")
    for number, place in enumerate(places):
        process = processes[number]
        process.pid, process.gpuInstanceId, process.computeInstanceId = 1000 + number, *place


@_named("nvmlDeviceGetGraphicsRunningProcesses_v3")
def _graphics_processes(gpu: Gpu, count: Any, processes: Any) -> None:
    count.value = 0
