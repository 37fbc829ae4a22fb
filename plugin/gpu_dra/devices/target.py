"""A device as a step records it: enough to find it again without a scan."""

from typing import Self

import msgspec

from gpu_dra import nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.step import Node
from gpu_dra.errors import PluginError


class Place(msgspec.Struct, frozen=True):
    profile_id: int
    start: int
    has_graphics: bool


class Target(msgspec.Struct, frozen=True, tag="gpu", omit_defaults=True):
    name: str
    gpu_uuid: str
    minor: int
    pci_address: str
    place: Place | None = None
    """None for a whole GPU."""

    @classmethod
    def of(cls, device: Allocatable) -> Self:
        gpu, part = device.gpu, device.partition
        place = Place(part.profile.id, part.start, "+gfx" in part.name) if part else None
        return cls(device.name, gpu.uuid, gpu.minor, gpu.pci_address, place)

    def instance(self, node: Node, deadline: Deadline) -> nvml.Instance | None:
        """What is at a partition's place now."""

        def find(handle: nvml.Handle) -> nvml.Instance | None:
            if handle.minor() != self.minor:  # A change of the MIG mode can do that.
                raise PluginError(f"{self.name} now means another GPU; delete the pod")
            return handle.mig.find(self.place.profile_id, self.place.start) if self.place else None

        return node.hardware.call(self.gpu_uuid, find, deadline)

    def require_instance(
        self, node: Node, deadline: Deadline
    ) -> tuple[nvml.Instance, nvml.ComputeInstance]:
        if (instance := self.instance(node, deadline)) and instance.device:
            return instance, instance.device
        node.inventory.want_scan()
        raise PluginError(
            f"device {self.name} does not exist now; if the GPU was repartitioned, delete the pod; "
            "for admin access, which makes no partition, ask for the whole GPU"
        )
