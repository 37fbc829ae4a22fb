"""GPUs as the scheduler sees them, with the names and values of NVIDIA's Go plugin."""

import re
from collections.abc import Iterator

import msgspec

from gpu_dra import DRIVER_NAME, nvml
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot

_MAX_STRING_BYTES = 64


class Taint(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


class Device(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of a ResourceSlice's `devices`."""

    name: str
    attributes: dict[str, dict[str, object]] = {}
    capacity: dict[str, dict[str, object]] = {}
    taints: tuple[Taint, ...] = ()


def devices(snapshot: Snapshot, *, evict: bool = False) -> list[Device] | None:
    """None while it is not known yet."""
    if snapshot is UNSCANNED:
        return None
    if snapshot.versions is None:
        return []
    effect = "NoExecute" if evict else "NoSchedule"
    return [
        _device(gpu, snapshot.versions, tuple(_taints(snapshot, gpu, effect)))
        for gpu in sorted(snapshot.gpus.values(), key=lambda gpu: gpu.minor)
    ]


def _taints(snapshot: Snapshot, gpu: Gpu, effect: str) -> Iterator[Taint]:
    if fault := snapshot.fault(gpu):
        # The fault's own time, or each rewrite would start the pods' toleration periods anew.
        since = fault.since
        if fault.unreachable:
            yield Taint(f"{DRIVER_NAME}/gpu-lost", effect, "", since)
        if fault.xid is not None:
            yield Taint(f"{DRIVER_NAME}/xid", effect, str(fault.xid), since)


def _device(gpu: Gpu, versions: nvml.Versions, taints: tuple[Taint, ...]) -> Device:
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
        taints,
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
