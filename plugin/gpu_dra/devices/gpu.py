"""One physical GPU as a value, and how it is read from NVML."""

import dataclasses
from pathlib import Path

from gpu_dra import nvml
from gpu_dra.devices import pci
from gpu_dra.errors import PluginError

_DISPLAY_ADAPTERS = {"DGX Display", "NVIDIA DGX Display"}
_IN_MIG_MODE = "it is in MIG mode, so it is not offered whole"


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    minor: int
    pci_address: str
    product_name: str
    brand: str
    architecture: str
    compute_capability: tuple[int, int]
    addressing_mode: str | None
    memory_bytes: int | None
    pcie_root: str | None
    numa_node: int | None
    fault: str | None = None
    """Why it no longer answers. The other fields are then the last that it gave."""

    @property
    def name(self) -> str:
        return _name(self.minor)


@dataclasses.dataclass(frozen=True)
class Withheld:
    """A GPU that is not offered, with as much of its identity as is known."""

    name: str
    reason: str
    identifiers: frozenset[str] = frozenset()


def read(index: int, host_root: Path, excluded: frozenset[str]) -> Gpu | Withheld:
    handle = nvml.Handle(index)
    uuid, minor, bus_id = handle.uuid(), handle.minor(), handle.pci_bus_id()
    address = pci.parse_address(bus_id)
    if address is None:
        raise PluginError(f"NVML gives it the malformed PCI address {bus_id!r}")
    identifiers = frozenset({uuid, address})
    if identifiers & excluded:
        return Withheld(_name(minor), "--exclude-gpus names it", identifiers)
    if (product_name := handle.product_name()) in _DISPLAY_ADAPTERS:
        return Withheld(_name(minor), "it is a display adapter", identifiers)
    # Before the memory, which a MIG parent tells only to privileged callers.
    if handle.in_mig_mode():
        return Withheld(_name(minor), _IN_MIG_MODE, identifiers)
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


def probe(gpu: Gpu) -> None:
    """Raise unless this very GPU answers now and is whole."""
    handle = nvml.Handle(gpu.index)
    if (handle.uuid(), handle.minor()) != (gpu.uuid, gpu.minor):
        raise PluginError("other hardware has taken its place")
    if handle.in_mig_mode():
        raise PluginError(_IN_MIG_MODE)
    # NVML may answer the questions above from its own memory. This one needs the hardware.
    handle.memory_bytes()


def _name(minor: int) -> str:
    return f"gpu-{minor}"
