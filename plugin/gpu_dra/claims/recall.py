"""Gives a claim's record, rebuilt from what is on the node if it is lost or damaged."""

import dataclasses
from collections.abc import Callable

import msgspec

from gpu_dra import errors, log
from gpu_dra.claims import features, label
from gpu_dra.claims.ledger import DamagedError, Ledger
from gpu_dra.claims.record import FORMAT_VERSION, Record, RecordedStep, in_order
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.journal import Journal
from gpu_dra.devices.step import Site
from gpu_dra.events import Events


@dataclasses.dataclass(frozen=True)
class Recall:
    ledger: Ledger
    journal: Journal
    site: Site
    events: Events
    inherit: Callable[[str], Record | None]
    """Writes the record anew if the claim is the Go plugin's."""

    def __call__(self, uid: str) -> Record | None:
        """None if the node has no trace of the claim. The caller holds the claim's lock."""
        damage = None
        try:
            if record := self.ledger.read(uid):
                return record
        except DamagedError as error:
            damage = str(error)

        spec = WriteSpec(uid, self.site.cdi_root)
        annotations, held = spec.stored_annotations(), self.ledger.gpus_held_by(uid)
        if damage is None and annotations is None and not held:
            return None
        if record := self.inherit(uid):
            return record
        claim, held = label.claim(uid, annotations or {}), held | label.held(annotations or {})
        others, parts = features.unjournaled(uid, self.site), label.parts(annotations or {})
        steps = (*self._journaled(uid, held), *others, spec)
        record = Record(FORMAT_VERSION, claim, tuple(sorted(held)), (), steps, parts)
        self._replace(record, damage)
        return record

    def _journaled(self, uid: str, gpu_uuids: set[str]) -> tuple[RecordedStep, ...]:
        stored = [step for gpu in sorted(gpu_uuids) for step in self.journal.steps_of(uid, gpu)]
        return in_order(msgspec.convert(stored, list[RecordedStep]))

    def _replace(self, record: Record, damage: str | None) -> None:
        claim, cause = record.claim, damage or "it is missing"
        log.error("rebuilt a claim's record", **claim.log_fields, error=cause)
        self.events.warning("ClaimRecordRebuilt", f"rebuilt the record of claim {claim}: {cause}")
        try:
            if damage:
                self.ledger.set_aside(claim.uid)
            # Unless it is known to be unfinished, a pod may be using it.
            self.ledger.write(record, prepared=not self.ledger.is_unfinished(claim.uid))
        except OSError as error:  # A full disk must not block the unprepare.
            log.error(
                "cannot save a claim's record", **claim.log_fields, error=errors.explain(error)
            )
