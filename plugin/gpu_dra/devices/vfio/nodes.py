"""The device nodes by which a container opens a function that is bound to VFIO."""

from pathlib import Path

import msgspec

from gpu_cdi.spec import DeviceNode, Edits
from gpu_dra.devices import pci
from gpu_dra.errors import PluginError


class VfioTarget(msgspec.Struct, frozen=True, tag="vfio", omit_defaults=True):
    name: str
    pci_address: str
    prefers_iommufd: bool = False
    has_api_device: bool = False

    def edits(self, host_root: Path) -> Edits:
        group, own = of(host_root, self.pci_address)
        is_iommufd = self.prefers_iommufd and own and (host_root / "dev/iommu").exists()
        if (chosen := own if is_iommufd else group) is None:
            raise PluginError(
                f"device {self.name} has no VFIO node for this config; admin access does not bind "
                "it, and a kernel without VFIO groups needs backendPolicy PreferIommuFD"
            )
        if not self.has_api_device:
            return Edits(device_nodes=(chosen,))
        path = "/dev/iommu" if is_iommufd else "/dev/vfio/vfio"
        if (api := _node(path, host_root / "sys/class/misc" / Path(path).name)) is None:
            raise PluginError(f"the kernel has no {path}; turn off enableAPIDevice")
        return Edits(device_nodes=(chosen, api))


def of(host_root: Path, address: str) -> tuple[DeviceNode | None, DeviceNode | None]:
    """That of its IOMMU group, and its own for IOMMUFD. A kernel may have either or both."""
    folder = host_root / pci.DEVICES / address
    number = (folder / "iommu_group").resolve().name
    own = (_node(f"/dev/vfio/devices/{found.name}", found) for found in folder.glob("vfio-dev/*"))
    return _node(f"/dev/vfio/{number}", host_root / "sys/class/vfio" / number), next(own, None)


def _node(path: str, sysfs_folder: Path) -> DeviceNode | None:
    try:
        major, minor = map(int, (sysfs_folder / "dev").read_text().split(":"))
    except FileNotFoundError:
        return None
    return DeviceNode(path, "c", major, minor, file_mode=0o666)
