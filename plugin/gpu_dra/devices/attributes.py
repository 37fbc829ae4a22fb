"""A device's attributes. Those that NVIDIA's Go plugin has too have its names and values."""

import re
from collections.abc import Mapping

from gpu_dra import nvml
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.vfio import function
from gpu_dra.devices.vfio.function import Function

Attributes = dict[str, dict[str, object]]
_MAX_STRING_BYTES = 64


def by_name(name: str, snapshot: Snapshot) -> Attributes:
    if function.is_named(name):
        return of_function(found := snapshot.function(name), snapshot.gpu_of(found))
    assert snapshot.versions
    return of(snapshot.device(name), snapshot.versions)


def of(device: Allocatable, versions: nvml.Versions) -> Attributes:
    gpu, part = device.gpu, device.partition
    own = {
        "type": ("string", "mig" if part else "gpu"),
        "uuid": ("string", device.uuid),
        "parentUUID": ("string", part and gpu.uuid),
        "profile": ("string", part and part.name),
        "productName": ("string", _shortened(gpu.product_name)),
        "brand": ("string", gpu.brand),
        "architecture": ("string", gpu.architecture),
        "cudaComputeCapability": ("version", "{}.{}.0".format(*gpu.compute_capability)),
        "driverVersion": ("version", semantic_version(versions.driver)),
        "cudaDriverVersion": ("version", "{}.{}.0".format(*versions.cuda)),
        "addressingMode": ("string", gpu.addressing_mode),
    }
    return _known(own) | _topology(gpu.pci_address, gpu, gpu)


def of_function(found: Function, gpu: Gpu | None) -> Attributes:
    name = found.product_name or (gpu.product_name if gpu else "UNKNOWN_DEVICE")
    own = {
        "type": ("string", "vfio"),
        "uuid": ("string", found.uuid),
        "deviceID": ("string", found.device_id),
        "vendorID": ("string", function.VENDOR),
        "productName": ("string", _shortened(name)),
        "iommuFDEnabled": ("bool", found.has_iommufd),
    }
    return _known(own) | _topology(found.address, found, gpu)


def semantic_version(version: str) -> str | None:
    """Three numbers with no leading zeros. One bad version gets the whole slice rejected."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version)
    return ".".join(str(int(part)) for part in match.groups("0")) if match else None


def _topology(address: str, place: Gpu | Function, gpu: Gpu | None) -> Attributes:
    """The one that a partition needs least is last, as a device may have no room for it."""
    return _known(
        {
            "resource.kubernetes.io/pciBusID": ("string", address),
            "resource.kubernetes.io/pcieRoot": ("string", place.pcie_root),
            "resource.kubernetes.io/numaNode": ("int", place.numa_node),
            "pcieSwitch": ("string", place.pcie_switch),
            "nvlinkGroup": ("string", gpu and gpu.nvlink_group),
            "nvlinkClique": ("string", gpu and gpu.clique),
        }
    )


def _known(attributes: Mapping[str, tuple[str, object]]) -> Attributes:
    return {name: {kind: value} for name, (kind, value) in attributes.items() if value is not None}


def _shortened(text: str) -> str:
    return text.encode()[:_MAX_STRING_BYTES].decode(errors="ignore")
