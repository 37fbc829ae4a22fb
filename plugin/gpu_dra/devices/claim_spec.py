"""The step that writes a claim's own CDI spec."""

import msgspec

from gpu_cdi import atomic, driver, names
from gpu_cdi.spec import Device, Edits, Spec
from gpu_dra.deadline import Deadline
from gpu_dra.devices import driver_spec
from gpu_dra.devices.step import Node
from gpu_dra.errors import PluginError

# Kind, device names and file name are the Go plugin's, so one claim never has two rival specs.
_KIND = "k8s.gpu.nvidia.com/claim"


def cdi_ids(claim_uid: str, device: str) -> tuple[str, ...]:
    # The device's own ID is first, because the kubelet reports its health under the first.
    return names.device_id(_KIND, f"{claim_uid}-{device}"), driver_spec.DEVICE_ID


class SpecGpu(msgspec.Struct, frozen=True):
    name: str
    minor: int
    pci_address: str


class WriteSpec(msgspec.Struct, frozen=True, tag_field="kind", tag="spec"):
    claim_uid: str
    gpus: tuple[SpecGpu, ...] = ()

    def apply(self, node: Node, deadline: Deadline) -> None:
        snapshot = node.inventory.snapshot
        if snapshot.versions is None:
            raise PluginError(snapshot.problem)
        installed = node.driver_spec.ensure(snapshot.versions.driver, deadline)
        devices = tuple(
            Device(f"{self.claim_uid}-{gpu.name}", installed.gpu_edits(gpu.minor, gpu.pci_address))
            for gpu in self.gpus
        )
        spec = Spec(_KIND, devices, Edits(env=(driver.NO_OTHER_GPUS,)))
        atomic.write(node.specs.file(_KIND, self.claim_uid), spec.encode())

    def undo(self, node: Node, deadline: Deadline) -> None:
        atomic.remove(node.specs.file(_KIND, self.claim_uid))
