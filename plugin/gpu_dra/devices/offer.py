"""GPUs as the scheduler sees them, with the names and values of NVIDIA's Go plugin."""

import re

import msgspec

from gpu_dra import DRIVER_NAME, nvml
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot

_MAX_STRING_BYTES = 64


class Taint(msgspec.Struct, frozen=True, omit_defaults=True):
    key: str
    effect: str
    value: str = ""


class Device(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of a ResourceSlice's `devices`."""

    name: str
    attributes: dict[str, dict[str, object]] = {}
    capacity: dict[str, dict[str, object]] = {}
    taints: tuple[Taint, ...] = ()


_LOST = Taint(f"{DRIVER_NAME}/gpu-lost", "NoSchedule")


def devices(snapshot: Snapshot) -> list[Device] | None:
    """None while it is not known yet."""
    if snapshot is UNSCANNED:
        return None
    if snapshot.versions is None:
        return []
    gpus = sorted(snapshot.gpus.values(), key=lambda gpu: gpu.minor)
    return [_device(gpu, snapshot.versions) for gpu in gpus]


def _device(gpu: Gpu, versions: nvml.Versions) -> Device:
    attributes: dict[str, tuple[str, object]] = {
        "type": ("string", "gpu"),
        "uuid": ("string", gpu.uuid),
        "productName": ("string", _shortened(gpu.product_name)),
        "brand": ("string", gpu.brand),
        "architecture": ("string", gpu.architecture),
        "cudaComputeCapability": ("version", "{}.{}.0".format(*gpu.compute_capability)),
        "driverVersion": ("version", semantic_version(versions.driver)),
        "cudaDriverVersion": ("version", "{}.{}.0".format(*versions.cuda)),
        "addressingMode": ("string", gpu.addressing_mode),
        "resource.kubernetes.io/pciBusID": ("string", gpu.pci_address),
        "resource.kubernetes.io/pcieRoot": ("string", gpu.pcie_root),
        "resource.kubernetes.io/numaNode": ("int", gpu.numa_node),
    }
    return Device(
        gpu.name,
        {name: {kind: value} for name, (kind, value) in attributes.items() if value is not None},
        {"memory": {"value": quantity(gpu.memory_bytes)}} if gpu.memory_bytes else {},
        (_LOST,) if gpu.fault else (),
    )


def semantic_version(version: str) -> str | None:
    """Three numbers with no leading zeros. One bad version gets the whole slice rejected."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version)
    return ".".join(str(int(part)) for part in match.groups("0")) if match else None


def quantity(count: int) -> str:
    """Spelled as the API server stores it, so that a stored slice compares equal."""
    base, suffixes = (1024, ("Ki", "Mi", "Gi", "Ti")) if count % 1024 == 0 else (1000, "kMGT")
    suffix = ""
    for larger in suffixes:
        if count and count % base == 0:
            count, suffix = count // base, larger
    return f"{count}{suffix}"


def _shortened(text: str) -> str:
    return text.encode()[:_MAX_STRING_BYTES].decode(errors="ignore")
