"""A physical GPU as a value."""

import msgspec

from gpu_dra.devices.layout import Layout


class Gpu(msgspec.Struct, frozen=True, tag=True):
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
    layout: Layout = Layout()
    pcie_switch: str | None = None
    nvlink_group: str | None = None
    clique: str | None = None
    kept_name: str | None = None
    """If it came back from VFIO with another minor."""

    @property
    def name(self) -> str:
        return self.kept_name or device_name(self.minor)


class Withheld(msgspec.Struct, frozen=True, tag=True):
    """A GPU that is not offered, with as much of its identity as is known."""

    name: str
    reason: str
    uuid: str | None = None
    pci_address: str | None = None
    pending: bool = False
    """It is slow to answer, and may yet be offered."""


def device_name(minor: int) -> str:
    return f"gpu-{minor}"
