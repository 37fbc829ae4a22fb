"""PCI addresses, and what sysfs knows about them."""

import os
import re
from pathlib import Path

from gpu_cdi import atomic

DEVICES = "sys/bus/pci/devices"
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def parse_address(text: str) -> str | None:
    """The kernel's form, `0000:3b:00.0`, of the forms that NVML, nvidia-smi and lspci print."""
    match = _ADDRESS.fullmatch(text.lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def bound_gpus(host_root: Path) -> list[str]:
    """The addresses of the driver's GPUs, in the order in which NVML numbers them."""
    return sorted(atomic.names(host_root / "proc/driver/nvidia/gpus"))


def minors(host_root: Path, address: str) -> list[int]:
    """That of the GPU's node, as the driver tells it without NVML."""
    listing = (host_root / "proc/driver/nvidia/gpus" / address / "information").read_text()
    return [int(minor) for minor in re.findall(r"(?m)^Device Minor:\s*(\d+)", listing)]


def read(host_root: Path, address: str, name: str) -> str:
    return atomic.read(f"{host_root}/{DEVICES}/{address}/{name}").decode().strip()


def driver(host_root: Path, address: str) -> str | None:
    return os.path.basename(_link(f"{host_root}/{DEVICES}/{address}/driver")) or None


def pcie_root(host_root: Path, address: str) -> str | None:
    return next(iter(_ancestors(host_root, address)), None)


def pcie_switch(host_root: Path, address: str) -> str | None:
    """The upstream port of the topmost switch. Below it, traffic need not pass the CPU."""
    # The root complex, a root port, and then two ports for each switch.
    ancestors = _ancestors(host_root, address)
    return parse_address(ancestors[2]) if len(ancestors) >= 4 else None


def numa_node(host_root: Path, address: str) -> int | None:
    try:
        node = int(read(host_root, address, "numa_node"))
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def _ancestors(host_root: Path, address: str) -> list[str]:
    target = _link(f"{host_root}/{DEVICES}/{address}")
    match = re.search(rf"/devices/(pci.+)/{re.escape(address)}$", target)
    return match[1].split("/") if match else []


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
