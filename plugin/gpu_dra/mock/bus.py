"""A mock node's PCI bus in sysfs: functions, their drivers, and IOMMU groups."""

import itertools
import shutil
from pathlib import Path

from gpu_cdi import atomic
from gpu_dra.devices import pci
from gpu_dra.mock.boards import Place
from gpu_dra.mock.files import link, put

DRIVERS = "sys/bus/pci/drivers"
GROUPS = "sys/kernel/iommu_groups"
NO_OVERRIDE = "(null)"
# The vendor, the class and the usual driver of each kind of function.
KINDS = {
    "gpu": (0x10DE, 0x030200, "nvidia"),
    "audio": (0x10DE, 0x040300, "snd_hda_intel"),
    "nic": (0x15B3, 0x020700, "mlx5_core"),
    "bridge": (0x1000, 0x060400, "pcieport"),
}
MODULES = {"vfio_pci": "vfio-pci", "nvgrace_gpu_vfio_pci": "nvgrace_gpu_vfio_pci"}
_RELEASE = "6.8.0-mock"
_ALIASES = """\
alias pci:v000010DEd*sv*sd*bc03sc02i00* nvidia
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000010DEd00002941sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
"""


def write(node: Path) -> None:
    put(node / "proc/sys/kernel/osrelease", f"{_RELEASE}\n")
    put(node / f"lib/modules/{_RELEASE}/modules.alias", _ALIASES)
    put(node / "sys/class/misc/vfio/dev", "10:196\n")
    put(node / "sys/class/misc/iommu/dev", "10:121\n")
    put(node / "dev/iommu", "")
    for _, _, driver in KINDS.values():
        (node / DRIVERS / driver).mkdir(parents=True)


def folder(node: Path, address: str) -> Path:
    return (node / pci.DEVICES / address).resolve()


def add(
    node: Path, place: Place, kind: str, device_id: int, memory_mib: int = 0, group: str = ""
) -> None:
    """Without `group`, it gets an IOMMU group of its own."""
    node, (vendor, code, _) = node.resolve(), KINDS[kind]
    device, digits = node / "sys/devices" / place.path, f"{code:06X}"
    window = 1 << ((memory_mib << 20) - 1).bit_length()
    bars = [(16 << 20, 0x40200), (window, 0x14220C), (0, 0), (32 << 20, 0x14220C)]
    for name, text in {
        "vendor": f"{vendor:#06x}",
        "device": f"{device_id:#06x}",
        "class": f"{code:#08x}",
        "numa_node": place.numa,
        "driver_override": NO_OVERRIDE,
        "modalias": f"pci:v{vendor:08X}d{device_id:08X}sv{vendor:08X}sd00000001"
        f"bc{digits[:2]}sc{digits[2:4]}i{digits[4:]}",
        "resource": "\n".join(
            " ".join(f"{n:#018x}" for n in (size, max(0, 2 * size - 1), flags))
            for size, flags in bars
        ),
    }.items():
        put(device / name, f"{text}\n")
    link(node / pci.DEVICES / place.address, device)
    group = group or _first_free("{}", atomic.names(node / GROUPS), start=10)
    link(node / GROUPS / group / "devices" / place.address, device)
    link(device / "iommu_group", node / GROUPS / group)
    set_driver(node, place.address, KINDS[kind][2])


def remove(node: Path, address: str) -> None:
    set_driver(node, address, None)
    device = folder(node, address)
    (device / "iommu_group/devices" / address).unlink(missing_ok=True)
    (node / pci.DEVICES / address).unlink()
    shutil.rmtree(device)


def usual_driver(node: Path, address: str) -> str:
    code = int(pci.read(node, address, "class"), 16)
    return next(driver for _, known, driver in KINDS.values() if known == code)


def set_driver(node: Path, address: str, driver: str | None) -> None:
    node = node.resolve()
    device = folder(node, address)
    group = (device / "iommu_group").resolve()
    (device / "driver").unlink(missing_ok=True)
    shutil.rmtree(device / "vfio-dev", ignore_errors=True)
    if driver:
        link(device / "driver", node / DRIVERS / driver)
    if driver in MODULES.values():
        # Like the real ones, these numbers are the lowest that are free.
        taken = [found.name for found in node.glob(f"{pci.DEVICES}/*/vfio-dev/*")]
        name = _first_free("vfio{}", taken)
        put(device / "vfio-dev" / name / "dev", f"511:{name.removeprefix('vfio')}\n")
        if not (numbers := node / "sys/class/vfio" / group.name / "dev").exists():
            used = [file.read_text() for file in node.glob("sys/class/vfio/*/dev")]
            put(numbers, _first_free("238:{}\n", used))
    elif not any(group.glob("devices/*/vfio-dev")):
        shutil.rmtree(node / "sys/class/vfio" / group.name, ignore_errors=True)


def _first_free(pattern: str, taken: list[str], start: int = 0) -> str:
    return next(name for name in map(pattern.format, itertools.count(start)) if name not in taken)
