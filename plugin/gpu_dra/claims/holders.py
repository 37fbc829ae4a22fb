"""Keeps claims apart. The scheduler does too, but not after a forced deletion."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gpu_dra import quantity
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.part import Part, Want
from gpu_dra.devices.allocatable import gpu_name
from gpu_dra.devices.layout import overlap
from gpu_dra.errors import PluginError


class _Hold(NamedTuple):
    claim: ClaimRef
    part: Part


class HeldError(PluginError):
    def __init__(self, part: Part, problem: str, holders: Sequence[ClaimRef]) -> None:
        super().__init__(f"device {part.device} ({part.gpu_uuid}) {problem}")
        self.holders = holders


@dataclasses.dataclass(frozen=True)
class Holders:
    ledger: Ledger
    allows_shares: bool

    def require_free(self, claim: ClaimRef, wants: Sequence[Want], *, is_repeat: bool) -> None:
        """The caller holds the GPUs' locks. A repeat's shares outlast a change of the settings."""
        holds: dict[str, list[_Hold]] = {}
        for want in wants:
            part = want.part
            if part.gpu_uuid not in holds:
                holds[part.gpu_uuid] = self._others(claim, part, is_repeat=is_repeat)
            rivals = [
                hold for hold in holds[part.gpu_uuid] if overlap(hold.part.slices, part.slices)
            ]
            for rival in rivals:
                _check_sharing(claim, part, rival, may_share=self.allows_shares or is_repeat)
            if not is_repeat:
                _check_capacity(claim, want, rivals)
            holds[part.gpu_uuid].append(_Hold(claim, part))

    def is_held(self, gpu_uuid: str) -> bool:
        return self.ledger.is_held(gpu_uuid)

    def in_shares(self, gpu_uuid: str) -> dict[str, collections.Counter[str]]:
        """What shares take of each of the GPU's devices. Records are replaced whole."""
        taken: dict[str, collections.Counter[str]] = {}
        for uid in self.ledger.holders(gpu_uuid):
            for part in self.ledger.read_or_blank(uid).parts:
                if part.share and part.gpu_uuid == gpu_uuid:
                    taken.setdefault(part.device, collections.Counter()).update(part.share.amounts)
        return taken

    def _others(self, claim: ClaimRef, wanted: Part, *, is_repeat: bool) -> list[_Hold]:
        holds: list[_Hold] = []
        whole = Part(wanted.gpu_uuid, gpu_name(wanted.device))
        for uid in sorted(set(self.ledger.holders(wanted.gpu_uuid)) - {claim.uid}):
            record = self.ledger.read_or_blank(uid)
            parts = [part for part in record.parts if part.gpu_uuid == wanted.gpu_uuid]
            # A record that tells nothing holds all of the GPU, but not against those already there.
            if parts or record.grants or not is_repeat or wanted == whole:
                holds += (_Hold(record.claim, part) for part in parts or [whole])
        return holds


def _check_sharing(claim: ClaimRef, part: Part, rival: _Hold, *, may_share: bool) -> None:
    theirs, holder = rival.part, f"claim {rival.claim} (UID {rival.claim.uid})"
    if may_share and part.share and theirs.share and part.device == theirs.device:
        if part.share.terms == theirs.share.terms:
            return
        problem = (
            f"is shared with {holder}, whose config ({theirs.share.terms}) conflicts with this one "
            f"({part.share.terms}); give all shares of a device one config, best in the DeviceClass"
        )
    elif rival.claim == claim:
        raise PluginError(
            f"its devices {theirs.device} and {part.device} overlap; let the scheduler allocate it"
        )
    else:
        clash = "is" if theirs.device == part.device else f"overlaps {theirs.device}, which is"
        problem = f"{clash} held by {holder}; it is free once that claim's pods have ended"
    raise HeldError(part, problem, [rival.claim] if rival.claim != claim else [])


def _check_capacity(claim: ClaimRef, want: Want, rivals: Sequence[_Hold]) -> None:
    taken = collections.Counter[str]()
    for rival in rivals:
        taken.update(rival.part.share.amounts if rival.part.share else {})
    for name, amount in want.part.share.amounts.items() if want.part.share else ():
        if name in want.capacity and amount > (left := want.capacity[name] - taken[name]):
            problem = (
                f"has {quantity.spell(max(0, left))} of {name} left for a share of "
                f"{quantity.spell(amount)}; it has room once other claims' pods have ended"
            )
            raise HeldError(want.part, problem, [r.claim for r in rivals if r.claim != claim])
