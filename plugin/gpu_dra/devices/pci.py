"""PCI addresses, and what sysfs knows about them."""

import os
import re
from pathlib import Path

from gpu_cdi import atomic

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def parse_address(text: str) -> str | None:
    """The kernel's form, `0000:3b:00.0`, of the forms that NVML, nvidia-smi and lspci print."""
    match = _ADDRESS.fullmatch(text.lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def bound_gpus(host_root: Path) -> list[str]:
    """The addresses of the driver's GPUs, in the order in which NVML numbers them."""
    return sorted(atomic.names(host_root / "proc/driver/nvidia/gpus"))


def pcie_root(host_root: Path, address: str) -> str | None:
    try:
        target = os.readlink(host_root / "sys/bus/pci/devices" / address)
    except OSError:
        return None
    match = re.search(rf"/devices/(pci[^/]+)/(.+/)?{re.escape(address)}$", target)
    return match[1] if match else None


def numa_node(host_root: Path, address: str) -> int | None:
    try:
        node = int((host_root / "sys/bus/pci/devices" / address / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
