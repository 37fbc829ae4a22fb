"""What a claim was given, and the steps that give it. This is the stored format."""

import typing
from collections.abc import Iterable

import msgspec

from gpu_dra.claims.claim import ClaimRef, Result
from gpu_dra.claims.inherit.steps import InCheckpoint, MpsDeployment
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.compute_mode import SetComputeMode
from gpu_dra.devices.metadata import WriteMetadata
from gpu_dra.devices.mig import EnableMig, MakeInstance
from gpu_dra.devices.mps import JoinMps
from gpu_dra.devices.time_slice import SetTimeSlice
from gpu_dra.devices.vfio.bind import BindVfio

FORMAT_VERSION = 1

# Every kind of step, in the order in which they are applied. The `kind` field tells them apart.
RecordedStep = (
    InCheckpoint
    | EnableMig
    | MakeInstance
    | SetComputeMode
    | SetTimeSlice
    | JoinMps
    | MpsDeployment
    | BindVfio
    | WriteMetadata
    | WriteSpec
)


def in_order(steps: Iterable[RecordedStep]) -> tuple[RecordedStep, ...]:
    """Each once."""
    kinds = typing.get_args(RecordedStep)
    unique = {msgspec.json.encode(step): step for step in steps}.values()  # Not all can be hashed.
    return tuple(sorted(unique, key=lambda step: kinds.index(type(step))))


class Grant(msgspec.Struct, frozen=True, omit_defaults=True):
    """One device for one request."""

    request: str
    device: str
    gpu_uuid: str
    admin_access: bool
    cdi_ids: tuple[str, ...]
    share_id: str | None = None

    @classmethod
    def of(cls, result: Result, gpu_uuid: str, cdi_ids: tuple[str, ...]) -> typing.Self:
        # The kubelet matches a container's request against this, and strips nothing.
        request, is_admin = result.main_request, bool(result.admin_access)
        return cls(request, result.device, gpu_uuid, is_admin, cdi_ids, result.share_id)


class Share(msgspec.Struct, frozen=True):
    amounts: dict[str, int]
    capacity: dict[str, int]
    """As at the first prepare, so that no change of the settings moves the share's limits."""
    terms: str
    """How the device is set up. All its shares must agree on it."""


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a claim holds of a GPU."""

    gpu_uuid: str
    device: str
    start: int = 0
    size: int = 0
    """In memory slices, and 0 for the whole GPU."""
    share: Share | None = None

    @property
    def slices(self) -> range | None:
        return range(self.start, self.start + self.size) if self.size else None


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    claim: ClaimRef
    held: tuple[str, ...]
    """The UUIDs of the GPUs that it holds, whole or in part. Admin access holds nothing."""
    grants: tuple[Grant, ...]
    """Empty in a record that was rebuilt."""
    steps: tuple[RecordedStep, ...]
    parts: tuple[Part, ...] = ()
    """A GPU that has none here is held whole."""
    pods: dict[str, str] = {}
    """Names by UID, as of the last prepare."""

    @property
    def devices(self) -> set[str]:
        return {grant.device for grant in self.grants}

    @property
    def is_inherited(self) -> bool:
        return any(isinstance(step, InCheckpoint) for step in self.steps)

    def slices_on(self, gpu_uuid: str) -> list[range | None]:
        """None stands for the whole GPU."""
        return [part.slices for part in self.parts if part.gpu_uuid == gpu_uuid] or [None]

    @property
    def gpu_uuids(self) -> set[str]:
        return {*self.held, *(grant.gpu_uuid for grant in self.grants)}
