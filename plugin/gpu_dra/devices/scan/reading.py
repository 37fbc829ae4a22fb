"""Reads one GPU from NVML. A reading is plain data, so it can come from another process."""

import functools
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpu_dra import nvml
from gpu_dra.devices import counters, layout, pci
from gpu_dra.devices.gpu import Gpu, Withheld, device_name
from gpu_dra.devices.health import Vitals
from gpu_dra.devices.journal import Journal
from gpu_dra.devices.layout import Layout
from gpu_dra.errors import PassingError, PluginError

_DISPLAY_ADAPTERS = {"DGX Display", "NVIDIA DGX Display"}
_NO_PERMISSION = "NVML refuses to tell of its MIG layout; run the plugin privileged"


class Scope(msgspec.Struct, frozen=True):
    """The settings that a reading depends on."""

    host_root: str
    journal: Journal
    excluded: frozenset[str] = frozenset()
    dynamic_mig: bool = False
    passthrough: bool = False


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


def read(index: int, scope: Scope) -> Reading:
    began_at = time.monotonic()
    try:
        handle = nvml.Handle(index)
        gpu = _identify(index, handle, scope)
        if isinstance(gpu, Withheld):
            return gpu
        return Answered(gpu, _vitals(handle, handle.energy_since_reset()), began_at)
    except PluginError as error:
        return failure(error)


def probe(gpu: Gpu, journal: Journal, handle: nvml.Handle, *, whole: bool) -> Vitals:
    """The quick reading before a prepare. Raises unless this very GPU answers."""
    if handle.minor() != gpu.minor:
        raise PluginError("other hardware has taken its place")
    mig, profiles = handle.mig, gpu.layout.profiles
    # If the mode is the plugin's own, the claims that hold partitions are the better answer.
    if whole and mig.is_on() and layout.read(mig, gpu.uuid, profiles, journal).mode_is_foreign:
        raise PluginError("it is in MIG mode, so it is not offered whole")
    # NVML may answer the questions above from its own memory, and a GPU may have no vitals.
    handle.memory_bytes()
    return _vitals(handle, None)


def _vitals(handle: nvml.Handle, energy: int | None) -> Vitals:
    return Vitals(handle.recovery_action(), handle.uncorrected_ecc(), handle.remap_failed(), energy)


def _identify(index: int, handle: nvml.Handle, scope: Scope) -> Gpu | Withheld:
    uuid, minor, bus_id = handle.uuid(), handle.minor(), handle.pci_bus_id()
    address = pci.parse_address(bus_id)
    if address is None:
        raise PluginError(f"NVML gives it the malformed PCI address {bus_id!r}")
    if {uuid, address} & scope.excluded:
        return Withheld(device_name(minor), "--exclude-gpus names it", uuid, address)
    if (product_name := handle.product_name()) in _DISPLAY_ADAPTERS:
        return Withheld(device_name(minor), "it is a display adapter", uuid, address)
    architecture, host_root = handle.architecture(), Path(scope.host_root)
    try:
        found = _layout(handle.mig, uuid, architecture, scope)
        memory_bytes = handle.memory_bytes()
    except nvml.NvmlError as error:
        failed, is_refused = failure(error), error.code == "NO_PERMISSION"
        if failed.lost or failed.passing or (handle.mig.is_on() and not is_refused):
            raise  # A fault, so that its partitions stay known and are tainted.
        cause = _NO_PERMISSION if is_refused else failed.cause
        if handle.mig.is_on():
            return Withheld(device_name(minor), cause, uuid, address)
        found, memory_bytes = Layout(obstacle=cause), handle.memory_bytes()
    return Gpu(
        index=index,
        uuid=uuid,
        minor=minor,
        pci_address=address,
        product_name=product_name,
        brand=handle.brand(),
        architecture=architecture,
        compute_capability=handle.compute_capability(),
        addressing_mode=handle.addressing_mode(),
        memory_bytes=memory_bytes,
        pcie_root=pci.pcie_root(host_root, address),
        numa_node=pci.numa_node(host_root, address),
        layout=found,
        pcie_switch=pci.pcie_switch(host_root, address),
        clique=handle.clique(),
    )


def _layout(mig: nvml.MigHandle, uuid: str, architecture: str, scope: Scope) -> Layout:
    modes = mig.modes()
    if modes is None or not (modes[0] or scope.dynamic_mig):
        return Layout()
    known = _known_profiles(uuid, nvml.versions().driver, is_on=modes[0])
    known[:] = known or mig.profiles()
    found = layout.read(mig, uuid, known, scope.journal)
    if not scope.dynamic_mig:
        return found
    obstacle = layout.obstacle(mig, architecture, is_on=modes[0]) or counters.obstacle(known)
    return replace(found, obstacle=obstacle)


@functools.lru_cache(maxsize=512)
def _known_profiles(uuid: str, driver: str, *, is_on: bool) -> list[nvml.Profile]:
    """Reading them takes some thirty calls, and they are fixed. Only the GPU's lane fills it."""
    return []
