"""Plans the devices of a claim that are passed through."""

from typing import NamedTuple

from gpu_dra.claims import precedence
from gpu_dra.claims.claim import Allocation, Result
from gpu_dra.claims.config import Iommu, VfioDeviceConfig
from gpu_dra.claims.record import Part, Record
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.vfio import function
from gpu_dra.devices.vfio.bind import BindVfio
from gpu_dra.devices.vfio.function import Function
from gpu_dra.devices.vfio.nodes import VfioTarget
from gpu_dra.errors import PluginError


class Passage(NamedTuple):
    result: Result
    target: VfioTarget
    parts: tuple[Part, ...]
    """The function, and the GPU as NVML knows it, so that no other form of it can be had."""
    devices: tuple[Allocatable, ...]
    """The GPU whose health counts, while NVML has it."""

    @property
    def uuid(self) -> str:
        return function.uuid_of(self.target.address)

    def steps(self, claim_uid: str) -> list[BindVfio]:
        return [BindVfio(claim_uid, self.uuid, self.target.address)] if self.parts else []


def of(allocation: Allocation, snapshot: Snapshot, earlier: Record | None) -> list[Passage]:
    results = [result for result in allocation.results if function.is_named(result.device)]
    entries, passages = precedence.decode_all(allocation) if results else [], []
    for result in results:
        found, entry = snapshot.function(result.device), precedence.winner(entries, result)
        iommu = Iommu()
        if entry and isinstance(entry.config, VfioDeviceConfig):
            iommu = entry.config.iommu or iommu
        prefers_iommufd, api = iommu.backend_policy == "PreferIommuFD", iommu.enable_api_device
        target = VfioTarget(found.name, found.address, prefers_iommufd, bool(api))
        if result.admin_access:
            passages.append(Passage(result, target, (), ()))
        else:
            gpus = (gpu for gpu in snapshot.gpus.values() if gpu.pci_address == found.address)
            devices = tuple(map(Allocatable, gpus))
            if not devices and (fault := snapshot.faults.get(found.name)):
                raise PluginError(
                    f"device {found.name} is unhealthy: {fault.message}; "
                    "bind it to nvidia and reset it, or delete the pod to get another"
                )
            passages.append(Passage(result, target, _parts(found, snapshot, earlier), devices))
    return passages


def _parts(found: Function, snapshot: Snapshot, earlier: Record | None) -> tuple[Part, ...]:
    uuids = [found.uuid, *(gpu.uuid for gpu in [snapshot.gpu_of(found)] if gpu)]
    uuids += (
        part.gpu_uuid for part in (earlier.parts if earlier else ()) if part.device == found.name
    )
    return tuple(Part(uuid, found.name) for uuid in dict.fromkeys(uuids))
