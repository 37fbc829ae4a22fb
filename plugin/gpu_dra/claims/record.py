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
    grants: tuple[Grant, ...]
    steps: tuple[RecordedStep, ...]

    @property
    def gpu_uuids(self) -> set[str]:
        return {grant.gpu_uuid for grant in self.grants}

    @property
    def held(self) -> dict[str, str]:
        """The device names, by GPU, that no other claim may have. Admin access holds nothing."""
        return {grant.gpu_uuid: grant.device for grant in self.grants if not grant.admin_access}
