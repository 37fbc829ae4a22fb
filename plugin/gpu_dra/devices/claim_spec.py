"""The step that writes a claim's own CDI spec."""

import msgspec

from gpu_cdi import atomic, driver, folder, names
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


def claims_with_specs(cdi_root: str) -> set[str]:
    return folder.labels(cdi_root, _KIND)


class SpecGpu(msgspec.Struct, frozen=True):
    name: str
    minor: int
    pci_address: str


class _Annotated(msgspec.Struct):
    annotations: dict[str, str] = {}


class WriteSpec(msgspec.Struct, frozen=True, tag_field="kind", tag="spec"):
    cdi_root: str
    """Recorded, so that the undo finds the file after the flag has changed."""
    claim_uid: str
    gpus: tuple[SpecGpu, ...] = ()
    annotations: dict[str, str] = {}

    @property
    def file(self) -> str:
        return folder.file(self.cdi_root, _KIND, self.claim_uid)

    def apply(self, node: Node, deadline: Deadline) -> None:
        snapshot = node.inventory.snapshot
        if snapshot.versions is None:
            raise PluginError(snapshot.problem)
        installed = node.driver_spec.ensure(snapshot.versions.driver, deadline)
        devices = tuple(
            Device(f"{self.claim_uid}-{gpu.name}", installed.gpu_edits(gpu.minor, gpu.pci_address))
            for gpu in self.gpus
        )
        spec = Spec(_KIND, devices, Edits(env=(driver.NO_OTHER_GPUS,)), self.annotations)
        atomic.write(self.file, spec.encode())

    def undo(self, node: Node, deadline: Deadline) -> None:
        atomic.remove(self.file)

    def stored_annotations(self) -> dict[str, str] | None:
        """None if there is no file, and empty if it is damaged or another plugin's."""
        try:
            return msgspec.json.decode(atomic.read(self.file), type=_Annotated).annotations
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return {}
