"""Keeps claims apart. The scheduler does too, but not after a forced deletion."""

import collections
import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_cdi.marks import Mark
from gpu_dra import quantity
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.part import Part, Want
from gpu_dra.devices.allocatable import gpu_name
from gpu_dra.devices.layout import overlap
from gpu_dra.errors import PluginError

# File times are coarse and inodes are reused, so a younger file could be replaced unnoticed.
_SETTLED_NANOSECONDS = 100_000_000


class _Hold(NamedTuple):
    claim: ClaimRef
    part: Part

    def __str__(self) -> str:
        return f"claim {self.claim} (UID {self.claim.uid})"


class _Holder(NamedTuple):
    mark: Mark
    claim: ClaimRef
    parts: list[Part]
    is_rebuilt: bool


class HeldError(PluginError):
    def __init__(self, part: Part, problem: str, holders: Sequence[ClaimRef]) -> None:
        super().__init__(f"device {part.device} ({part.gpu_uuid}) {problem}")
        self.holders = holders


@dataclasses.dataclass(frozen=True)
class Holders:
    ledger: Ledger
    allows_shares: bool
    _last_read: dict[str, dict[str, _Holder]] = dataclasses.field(default_factory=dict)
    """By GPU and claim. A GPU's entry is replaced whole."""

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
        taken = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for holder in self._holders(gpu_uuid):
            for part in holder.parts:
                if part.share:
                    _add_share(taken[part.device], part)
        return dict(taken)

    def _others(self, claim: ClaimRef, wanted: Part, *, is_repeat: bool) -> list[_Hold]:
        whole = Part(wanted.gpu_uuid, gpu_name(wanted.device))
        return [
            _Hold(holder.claim, part)
            for holder in self._holders(wanted.gpu_uuid)
            if holder.claim.uid != claim.uid
            # A record that tells nothing holds all of the GPU, but not against those already there.
            if holder.parts or not (holder.is_rebuilt and is_repeat) or wanted == whole
            for part in holder.parts or [whole]
        ]

    def _holders(self, gpu_uuid: str) -> Iterable[_Holder]:
        """A GPU can have a hundred shares, so only the records that have changed are read."""
        before, now = self._last_read.get(gpu_uuid, {}), {}
        settled = time.time_ns() - _SETTLED_NANOSECONDS
        for uid in sorted(self.ledger.holders(gpu_uuid)):
            mark, holder = self.ledger.mark(uid), before.get(uid)
            if not (mark and holder and holder.mark == mark):
                record = self.ledger.read_or_blank(uid)
                parts = [part for part in record.parts if part.gpu_uuid == gpu_uuid]
                is_lasting = mark and mark[-1] < settled and record.grants
                holder = _Holder(
                    mark if is_lasting else None, record.claim, parts, not record.grants
                )
            now[uid] = holder
        self._last_read[gpu_uuid] = now
        return now.values()


def _add_share(total: collections.Counter[str], part: Part) -> None:
    for name, amount in part.share.amounts.items() if part.share else ():
        total[name] += amount


def _check_sharing(claim: ClaimRef, part: Part, rival: _Hold, *, may_share: bool) -> None:
    theirs = rival.part
    if may_share and part.share and theirs.share and part.device == theirs.device:
        if part.share.terms == theirs.share.terms:
            return
        problem = (
            f"is shared with {rival}, whose config ({theirs.share.terms}) conflicts with this one "
            f"({part.share.terms}); give all shares of a device one config, best in the DeviceClass"
        )
    elif rival.claim == claim:
        raise PluginError(
            f"its devices {theirs.device} and {part.device} overlap; let the scheduler allocate it"
        )
    else:
        clash = "is" if theirs.device == part.device else f"overlaps {theirs.device}, which is"
        problem = f"{clash} held by {rival}; it is free once that claim's pods have ended"
    raise HeldError(part, problem, [rival.claim] if rival.claim != claim else [])


def _check_capacity(claim: ClaimRef, want: Want, rivals: Sequence[_Hold]) -> None:
    taken = collections.Counter[str]()
    for rival in rivals:
        _add_share(taken, rival.part)
    for name, amount in want.part.share.amounts.items() if want.part.share else ():
        if name in want.capacity and amount > (left := want.capacity[name] - taken[name]):
            problem = (
                f"has {quantity.spell(max(0, left))} of {name} left for a share of "
                f"{quantity.spell(amount)}; it has room once other claims' pods have ended"
            )
            raise HeldError(want.part, problem, [r.claim for r in rivals if r.claim != claim])
