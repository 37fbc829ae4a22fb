"""A GPU as the PCI bus shows it, whichever driver it has."""

import contextlib
import functools
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from gpu_cdi import atomic
from gpu_cdi.roots import Root
from gpu_dra.devices import pci

PREFIX = "gpu-vfio-"
VENDOR = "0x10de"
NVIDIA_DRIVER = "nvidia"
JOURNAL_KEY = "vfio"
UNREAD = "NVML has not told of it yet"
_GPU_CLASSES = ("0x0300", "0x0302")
_BRIDGE_CLASS = "0x0604"
_BARS = 6
_TYPE_MASK, _IS_64_BIT = 0x6, 0x4


class Function(msgspec.Struct, frozen=True):
    name: str
    address: str
    device_id: str
    product_name: str | None
    addressable_bytes: int
    pcie_root: str | None
    pcie_switch: str | None
    numa_node: int | None
    has_iommufd: bool
    is_on_nvidia: bool
    obstacle: str | None
    """Why it cannot be passed through."""

    @property
    def uuid(self) -> str:
        return uuid_of(self.address)


def is_named(device_name: str) -> bool:
    return device_name.startswith(PREFIX)


@functools.lru_cache(maxsize=512)
def uuid_of(address: str) -> str:
    """The Go plugin's. NVML's own cannot be read under another driver."""
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, address))


def is_vfio_driver(driver: str | None) -> bool:
    return "vfio" in (driver or "")


def addresses(host_root: Path) -> list[str]:
    """Of NVIDIA's GPUs, without virtual functions."""
    return _gpus_among(host_root, tuple(sorted(atomic.names(host_root / pci.DEVICES))))


def read_all(host_root: Path, slots: Sequence[str]) -> Iterator[Function]:
    """A function's number is its place in `slots`."""
    for number, address in enumerate(slots):
        with contextlib.suppress(OSError):  # It has left the bus.
            yield _read(host_root, f"{PREFIX}{number}", address)


def companions(host_root: Path, address: str) -> list[str]:
    """The card's other functions, such as its audio. They go with it."""
    slot = address.rpartition(".")[0]
    return [
        other
        for other in sorted(atomic.names(host_root / pci.DEVICES))
        if other.startswith(f"{slot}.")
        and pci.read(host_root, other, "vendor") == VENDOR
        and not pci.read(host_root, other, "class").startswith(_GPU_CLASSES)
    ]


def obstacle(host_root: Path, address: str) -> str | None:
    folder, driver = host_root / pci.DEVICES / address, pci.driver(host_root, address)
    if not (members := set(atomic.names(folder / "iommu_group/devices"))):
        return "it is in no IOMMU group; turn on the IOMMU in the firmware and the kernel"
    others = sorted(members - {address})
    others = [o for o in others if not pci.read(host_root, o, "class").startswith(_BRIDGE_CLASS)]
    if strangers := others and sorted({*others} - {*companions(host_root, address)}):
        return (
            f"its IOMMU group also has {', '.join(strangers)}, which its tenant could reach; "
            "turn on ACS, or move the card to another slot"
        )
    # Not by sriov_numvfs, whose read waits for any bind or unbind that hangs.
    if (folder / "virtfn0").is_symlink():
        return "it has virtual functions; write 0 to its sriov_numvfs"
    if driver not in (None, NVIDIA_DRIVER) and not is_vfio_driver(driver):
        return f"it is bound to {driver}; bind it to nvidia or vfio-pci"
    return None


def _read(host_root: Path, name: str, address: str) -> Function:
    device_id = pci.read(host_root, address, "device")
    return Function(
        name=name,
        address=address,
        device_id=device_id,
        product_name=_product_name(host_root, device_id),
        addressable_bytes=_addressable_bytes(pci.read(host_root, address, "resource")),
        pcie_root=pci.pcie_root(host_root, address),
        pcie_switch=pci.pcie_switch(host_root, address),
        numa_node=pci.numa_node(host_root, address),
        has_iommufd=(host_root / "dev/iommu").exists(),
        is_on_nvidia=pci.driver(host_root, address) == NVIDIA_DRIVER,
        obstacle=obstacle(host_root, address),
    )


@functools.lru_cache(maxsize=4)
def _gpus_among(host_root: Path, candidates: tuple[str, ...]) -> list[str]:
    """A server has hundreds of functions, and they seldom change."""
    found = []
    for address in candidates:
        with contextlib.suppress(OSError):
            if (
                pci.read(host_root, address, "vendor") == VENDOR
                and pci.read(host_root, address, "class").startswith(_GPU_CLASSES)
                and not (host_root / pci.DEVICES / address / "physfn").is_symlink()
            ):
                found.append(address)
    return found


def _addressable_bytes(resources: str) -> int:
    """The 64-bit BARs together, rounded up to a power of two."""
    rows = ([int(n, 16) for n in line.split()] for line in resources.splitlines()[:_BARS])
    total = sum(end - start + 1 for start, end, flags in rows if flags & _TYPE_MASK == _IS_64_BIT)
    return total and 1 << (total - 1).bit_length()


@functools.lru_cache(maxsize=64)
def _product_name(host_root: Path, device_id: str) -> str | None:
    """From the host's copy of the PCI ID database."""
    root = Root(host_root, Path("/"))
    for _, file in root.find(("/usr/share/misc", "/usr/share/hwdata", "/usr/share"), "pci.ids"):
        ours = root.here(file).read_text(errors="replace").partition(f"\n{VENDOR[2:]}  ")[2]
        devices = re.split(r"\n(?=[0-9a-f])", ours, maxsplit=1)[0]
        if names := re.findall(rf"(?m)^\t{device_id[2:]}  (.+)", devices):
            return str(names[0])
    return None
