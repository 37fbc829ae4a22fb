"""What a claim was given, and the steps that give it. This is the stored format."""

import msgspec

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.devices.claim_spec import WriteSpec

FORMAT_VERSION = 1

# Every kind of step, as a union that its `kind` field tells apart.
RecordedStep = WriteSpec


class Grant(msgspec.Struct, frozen=True):
    """One device for one request."""

    request: str
    device: str
    gpu_uuid: str
    admin_access: bool
    cdi_ids: tuple[str, ...]


class Record(msgspec.Struct, frozen=True):
    version: int
    claim: ClaimRef
    held: tuple[str, ...]
    """The UUIDs of the GPUs that no other claim may have. Admin access holds nothing."""
    grants: tuple[Grant, ...]
    """Empty in a record that was rebuilt."""
    steps: tuple[RecordedStep, ...]

    @property
    def gpu_uuids(self) -> set[str]:
        return {*self.held, *(grant.gpu_uuid for grant in self.grants)}
