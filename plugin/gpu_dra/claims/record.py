"""What a claim was given, and the steps that give it. This is the stored format."""

import typing
from collections.abc import Iterable

import msgspec

from gpu_dra.claims import features
from gpu_dra.claims.claim import ClaimRef, Result
from gpu_dra.claims.inherit.steps import InCheckpoint, MpsDeployment
from gpu_dra.claims.part import Part
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.step import Step

FORMAT_VERSION = 1

# Every kind of step, in the order in which they are applied. The `kind` field tells them apart.
RecordedStep = InCheckpoint | features.Steps | MpsDeployment | WriteSpec
_ORDER = typing.get_args(RecordedStep)


def in_order(steps: Iterable[Step]) -> tuple[RecordedStep, ...]:
    """Each once."""
    unique = {msgspec.json.encode(step): step for step in steps}.values()  # Not all can be hashed.
    ordered = sorted(unique, key=lambda step: _ORDER.index(type(step)))
    return typing.cast(tuple[RecordedStep, ...], tuple(ordered))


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
