"""Gives each of the Go plugin's claims a record, after which it is a claim like any other."""

import contextlib
import dataclasses
import functools
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from gpu_cdi import atomic
from gpu_dra import errors, log
from gpu_dra.claims.claim import UID, Allocation, ClaimRef
from gpu_dra.claims.features.mig import MakeInstance
from gpu_dra.claims.inherit import checkpoint, plan
from gpu_dra.claims.inherit.checkpoint import Checkpoint, Entry
from gpu_dra.claims.inherit.estate import Estate
from gpu_dra.claims.inherit.steps import InCheckpoint, MpsDeployment
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.plan import check_unchanged
from gpu_dra.claims.record import FORMAT_VERSION, Record, RecordedStep, in_order
from gpu_dra.deadline import Deadline
from gpu_dra.devices import claim_spec
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.step import GpuStep, Node
from gpu_dra.devices.vfio import function
from gpu_dra.events import Events
from gpu_dra.locks import Locks

_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Takeover:
    node: Node
    ledger: Ledger
    locks: Locks
    kubelet: KubeletState
    events: Events
    file: Path
    had_dynamic_mig: bool

    def run(self, scan: Callable[[], object]) -> None:
        """Before the first call is served. It scans only if there is something to take over."""
        if uids := [uid for uid, entry in self._entries().items() if self._is_due(uid, entry)]:
            scan()
            for uid in sorted(uids):
                with self.locks.hold([f"claim {uid}"], Deadline.after(_SECONDS)):
                    # Read anew, as another instance may have just released the claim.
                    if (entry := self._entries().get(uid)) and self._is_due(uid, entry):
                        self._adopt(uid, entry)
            scan()
        self._adopt_earlier_daemons()

    def adopt(self, uid: str) -> Record | None:
        """None if the claim is not the Go plugin's. The caller holds its lock."""
        return self._adopt(uid, entry) if (entry := self._entries().get(uid)) else None

    def _entries(self) -> dict[str, Entry]:
        try:
            found = self._read()
            entries = found.claims if found.is_of_this_boot else {}
        except checkpoint.DamagedError as error:
            _complain(str(error))
            cdi_root = self.node.site.cdi_root
            uids = filter(UID.fullmatch, claim_spec.claims_with_specs(cdi_root))
            guesses = ((uid, checkpoint.guess(WriteSpec(uid, cdi_root))) for uid in uids)
            entries = {uid: entry for uid, entry in guesses if entry}
        return {uid: entry for uid, entry in entries.items() if UID.fullmatch(uid)}

    def _is_due(self, uid: str, entry: Entry) -> bool:
        """Also if the Go plugin was back for a while, and has prepared a claim that we knew."""
        if not self._is_known(uid):
            return True
        record = self.ledger.read_or_blank(uid)
        if entry.is_guess or not record.steps:  # One that cannot be read is `Recall`'s business.
            return False
        return not record.is_inherited or (bool(record.grants) and record.devices != entry.devices)

    def _adopt(self, uid: str, entry: Entry) -> Record:
        claim, snapshot = self._named(uid, entry), self.node.inventory.snapshot
        daemons, slots = self._daemons(uid, entry), function.addresses(self.node.roots.host)
        left = Estate(claim, entry, snapshot, daemons, self.had_dynamic_mig, slots)
        spec, earlier = WriteSpec(uid, self.node.site.cdi_root), self.ledger.read_or_blank(uid)
        record = left.record(InCheckpoint(uid, str(self.file)), spec)
        made = record.steps
        if earlier.grants and earlier.devices != record.devices:
            self._retire(earlier, record)
        else:  # Pods may run on what either plugin has made.
            record = replace(record, steps=in_order([*_changes(earlier), *record.steps]))
        with self.locks.hold(record.gpu_uuids, Deadline.after(_SECONDS)):
            for step in made:
                if isinstance(step, MakeInstance):
                    step.enter(self.node, left.memo(step))
                elif isinstance(step, GpuStep):  # The Go plugin keeps no earlier values.
                    step.enter(self.node, change.memo if (change := step.change(self.node)) else "")
            # A record that cannot be read, and is unfinished, is in the middle of its release.
            is_leaving = self.ledger.is_unfinished(uid) and not earlier.steps
            prepared = self.ledger.is_prepared(uid) or (entry.is_complete and not is_leaving)
            if prepared and self.ledger.is_unfinished(uid):
                self.ledger.mark_prepared(uid)
            self.ledger.write(record, prepared=prepared)
        if prepared and not os.path.exists(spec.file):
            self._restore_spec(record, entry.allocation)
        self._announce(record)
        return record

    def _retire(self, earlier: Record, new: Record) -> None:
        """Its pods have ended, and the Go plugin got the unprepare. The sweep undoes the rest."""
        needed = {(step.gpu_uuid, step.key) for step in new.steps if isinstance(step, GpuStep)}
        steps = tuple(
            step
            for step in _changes(earlier)
            if not (isinstance(step, GpuStep) and (step.gpu_uuid, step.key) in needed)
        )
        remains = ClaimRef(f"{earlier.claim.uid}-{secrets.token_hex(4)}")
        with self.locks.hold(earlier.gpu_uuids, Deadline.after(_SECONDS)):
            self.ledger.write(replace(earlier, claim=remains, steps=steps), prepared=False)
            self.ledger.remove(earlier.claim.uid, earlier.gpu_uuids)

    def _adopt_earlier_daemons(self) -> None:
        """Only Deployments outlive a boot. The sweep undoes a record that is unfinished."""
        with contextlib.suppress(checkpoint.DamagedError):
            found = self._read()
            for uid in () if found.is_of_this_boot else filter(UID.fullmatch, found.claims):
                if steps := tuple(self._daemons(uid, Entry())):
                    with self.locks.hold([f"claim {uid}"], Deadline.after(_SECONDS)):
                        if not self._is_known(uid):
                            record = Record(FORMAT_VERSION, ClaimRef(uid), (), (), steps)
                            self.ledger.write(record, prepared=False)

    def _restore_spec(self, record: Record, allocation: Allocation) -> None:
        node = self.node
        try:
            planned = plan.again(
                record.claim, allocation, node.inventory.snapshot, node.site, record
            )
            check_unchanged(record, planned.record)
            planned.record.steps[-1].apply(node, Deadline.after(_SECONDS))
        except errors.EXPECTED as error:
            cause = errors.explain(error)
            log.error("an inherited claim has no CDI spec", **record.claim.log_fields, error=cause)

    def _daemons(self, uid: str, entry: Entry) -> list[MpsDeployment]:
        """A prepare that did not finish has left only the folder as a trace."""
        root = self.node.site.mps_root
        devices: dict[str, tuple[str, ...]] = dict.fromkeys(atomic.names(root), ())
        devices |= {group.config_state.daemon_id: group.names for group in entry.groups}
        return [
            MpsDeployment(uid, f"{root}/{daemon_id}", names)
            for daemon_id, names in devices.items()
            if re.fullmatch(rf"{re.escape(uid)}-[0-9a-f]{{5}}", daemon_id)
        ]

    def _named(self, uid: str, entry: Entry) -> ClaimRef:
        """The Go plugin drops a claim's name once it is prepared."""
        with contextlib.suppress(KeyError):
            return self.kubelet.claims()[uid].claim
        return ClaimRef(uid, entry.namespace, entry.name)

    def _announce(self, record: Record) -> None:
        devices = ",".join([grant.device for grant in record.grants] or record.held)
        log.info("inherited a claim of the Go plugin", **record.claim.log_fields, devices=devices)
        self.events.normal("ClaimInherited", f"inherited claim {record.claim} with {devices}")

    def _is_known(self, uid: str) -> bool:
        return self.ledger.is_prepared(uid) or self.ledger.is_unfinished(uid)

    def _read(self) -> Checkpoint:
        return checkpoint.read(self.file, self.node.roots.host, self.node.site.boot_id)


def _changes(record: Record) -> list[RecordedStep]:
    return [step for step in record.steps if not isinstance(step, InCheckpoint | WriteSpec)]


@functools.cache
def _complain(cause: str) -> None:
    """Once."""
    log.error("the Go plugin's claims are known only from their specs", error=cause)
