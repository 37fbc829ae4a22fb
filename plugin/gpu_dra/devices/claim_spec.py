"""The step that writes a claim's own CDI spec."""

import msgspec

from gpu_cdi import atomic, driver, folder, names
from gpu_cdi.spec import NO_EDITS, Device, Edits, Spec
from gpu_dra import DRIVER_NAME
from gpu_dra.deadline import Deadline
from gpu_dra.devices import driver_spec, layout
from gpu_dra.devices.step import FileStep, Node
from gpu_dra.devices.target import Target
from gpu_dra.devices.vfio.nodes import VfioTarget
from gpu_dra.errors import PluginError

# Kind, device names and file name are the Go plugin's, so one claim never has two rival specs.
_KIND = "k8s.gpu.nvidia.com/claim"
_INSTANCES = f"{DRIVER_NAME}/instances"


def claims_with_specs(cdi_root: str) -> set[str]:
    return folder.labels(cdi_root, _KIND)


def device_id(claim_uid: str, device: str) -> str:
    return names.device_id(_KIND, f"{claim_uid}-{device}")


class SpecDevice(msgspec.Struct, frozen=True, omit_defaults=True):
    target: Target | VfioTarget
    share_id: str | None = None
    edits: Edits = NO_EDITS
    """What other steps need in the container."""
    additions: Edits = NO_EDITS
    """More of that, which need not win over the driver's and so changes no ID."""

    def cdi_names(self, claim_uid: str) -> tuple[str, ...]:
        """Its edits are a CDI device of their own, so that they can follow the driver's and win."""
        name = "-".join(filter(None, (claim_uid, self.target.name, self.share_id)))
        return (name,) if self.edits == NO_EDITS else (name, f"{name}-sharing")

    def cdi_ids(self, claim_uid: str) -> tuple[str, ...]:
        own, *last = (names.device_id(_KIND, name) for name in self.cdi_names(claim_uid))
        # The device's own ID is first, because the kubelet reports its health under the first.
        files = (driver_spec.DEVICE_ID,) if isinstance(self.target, Target) else ()
        return own, *files, *last


_Instances = list[tuple[Target, str]]


class _Annotated(msgspec.Struct):
    annotations: dict[str, str] = {}


class WriteSpec(FileStep, frozen=True, tag="spec"):
    cdi_root: str
    """Recorded, so that the undo finds the file after the flag has changed."""
    devices: tuple[SpecDevice, ...] = ()
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    stands_alone: bool = False
    """Each device has one ID, which brings the driver's files too."""

    @property
    def file(self) -> str:
        return folder.file(self.cdi_root, _KIND, self.claim_uid)

    def apply(self, node: Node, deadline: Deadline) -> None:
        annotations, common = dict(self.annotations), Edits(env=(driver.NO_OTHER_GPUS,))
        devices: list[Device] = []
        opened: _Instances = []
        installed = None
        for device in self.devices:
            if isinstance(target := device.target, VfioTarget):
                edits = target.edits(node.roots.host)
            else:
                installed = installed or _installed(node, deadline)
                edits = _gpu_edits(target, installed, opened, node, deadline)
            edits = edits if device.additions == NO_EDITS else edits + device.additions
            pieces = (edits + device.edits,) if self.stands_alone else (edits, device.edits)
            devices += map(Device, device.cdi_names(self.claim_uid), pieces)
        if opened:
            annotations[_INSTANCES] = msgspec.json.encode(opened).decode()
        if self.stands_alone and installed:
            common = installed.driver.common_edits
        atomic.write(self.file, Spec(_KIND, tuple(devices), common, annotations).encode())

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


def _installed(node: Node, deadline: Deadline) -> driver_spec.Installed:
    snapshot = node.inventory.snapshot
    if snapshot.versions is None:
        raise PluginError(snapshot.problem)
    return node.driver_spec.ensure(snapshot.versions.driver, deadline)


def _gpu_edits(
    target: Target,
    installed: driver_spec.Installed,
    opened: _Instances,
    node: Node,
    deadline: Deadline,
) -> Edits:
    """It adds a partition's instance to `opened`."""
    if target.place is None:
        return installed.gpu_edits(target.minor, target.pci_address)
    instance, compute = target.require_instance(node, deadline)
    opened.append((target, layout.identity(instance)))
    graphics = target.pci_address if target.place.has_graphics else None
    return installed.driver.mig_edits(target.minor, instance.id, compute.id, graphics)


def instances(annotations: dict[str, str]) -> _Instances:
    """A stored spec's partitions, each with the identity of the instance that its nodes open."""
    try:
        return msgspec.json.decode(annotations.get(_INSTANCES, "[]"), type=_Instances)
    except msgspec.DecodeError:
        return []
