"""Reads one GPU from NVML. A reading is plain data, so it can come from another process."""

import time
from pathlib import Path

import msgspec

from gpu_dra import nvml
from gpu_dra.devices import pci
from gpu_dra.devices.gpu import Gpu, Withheld, device_name
from gpu_dra.devices.health import Vitals
from gpu_dra.errors import PassingError, PluginError

_DISPLAY_ADAPTERS = {"DGX Display", "NVIDIA DGX Display"}
_IN_MIG_MODE = "it is in MIG mode, so it is not offered whole"


class Answered(msgspec.Struct, frozen=True, tag=True):
    gpu: Gpu
    vitals: Vitals
    began_at: float


class Failed(msgspec.Struct, frozen=True, tag=True):
    cause: str
    lost: bool = False
    passing: bool = False


Reading = Answered | Withheld | Failed


def failure(error: PluginError) -> Failed:
    lost = isinstance(error, nvml.NvmlError) and error.code in ("GPU_IS_LOST", "RESET_REQUIRED")
    return Failed(str(error), lost, isinstance(error, PassingError))


def read(index: int, host_root: Path, excluded: frozenset[str]) -> Reading:
    began_at = time.monotonic()
    try:
        handle = nvml.Handle(index)
        gpu = _identify(index, handle, host_root, excluded)
        if isinstance(gpu, Withheld):
            return gpu
        return Answered(gpu, _vitals(handle, handle.energy_since_reset()), began_at)
    except PluginError as error:
        return failure(error)


def probe(gpu: Gpu) -> Vitals:
    """The quick reading before a prepare. Raises unless this very GPU answers and is whole."""
    handle = nvml.Handle(gpu.index)
    if (handle.uuid(), handle.minor()) != (gpu.uuid, gpu.minor):
        raise PluginError("other hardware has taken its place")
    if handle.in_mig_mode():
        raise PluginError(_IN_MIG_MODE)
    # NVML may answer the questions above from its own memory, and a GPU may have no vitals.
    handle.memory_bytes()
    return _vitals(handle, None)


def _vitals(handle: nvml.Handle, energy: int | None) -> Vitals:
    return Vitals(handle.recovery_action(), handle.uncorrected_ecc(), handle.remap_failed(), energy)


def _identify(
    index: int, handle: nvml.Handle, host_root: Path, excluded: frozenset[str]
) -> Gpu | Withheld:
    uuid, minor, bus_id = handle.uuid(), handle.minor(), handle.pci_bus_id()
    address = pci.parse_address(bus_id)
    if address is None:
        raise PluginError(f"NVML gives it the malformed PCI address {bus_id!r}")
    if {uuid, address} & excluded:
        return Withheld(device_name(minor), "--exclude-gpus names it", uuid, address)
    if (product_name := handle.product_name()) in _DISPLAY_ADAPTERS:
        return Withheld(device_name(minor), "it is a display adapter", uuid, address)
    # Before the memory, which a MIG parent tells only to privileged callers.
    if handle.in_mig_mode():
        return Withheld(device_name(minor), _IN_MIG_MODE, uuid, address)
    return Gpu(
        index=index,
        uuid=uuid,
        minor=minor,
        pci_address=address,
        product_name=product_name,
        brand=handle.brand(),
        architecture=handle.architecture(),
        compute_capability=handle.compute_capability(),
        addressing_mode=handle.addressing_mode(),
        memory_bytes=handle.memory_bytes(),
        pcie_root=pci.pcie_root(host_root, address),
        numa_node=pci.numa_node(host_root, address),
    )
