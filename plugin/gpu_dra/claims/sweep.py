"""Finds what no call of the kubelet will put right, and puts it right."""

import contextlib
import time
from collections.abc import Iterator

from gpu_dra import errors, log
from gpu_dra.boot import Boot
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.drift import Drift
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.lifecycle import UNDO_SECONDS, Lifecycle
from gpu_dra.claims.record import Record
from gpu_dra.deadline import Deadline
from gpu_dra.devices import claim_spec
from gpu_dra.devices.step import GpuStep
from gpu_dra.devices.vfio import function
from gpu_dra.errors import PassingError
from gpu_dra.events import Events

SWEEP_SECONDS = 5.0
# Between two passes that read every record and may ask the API server about it.
AUDIT_SECONDS = 300.0
# The kubelet stops the containers of a pod that was deleted by force well within this time.
GRACE_SECONDS = 15.0


class Sweep:
    """One thread calls it."""

    def __init__(
        self, lifecycle: Lifecycle, boot: Boot, kubelet: KubeletState, events: Events
    ) -> None:
        self._lifecycle = lifecycle
        self._ledger = lifecycle.ledger
        self._node = lifecycle.node
        self._boot = boot
        self._kubelet = kubelet
        self._events = events
        self._next_audit = 0.0
        self._unasked: set[str] = set()
        self.drift = Drift(lifecycle, events)
        self._complaints: dict[str, str] = {}

    def recover(self) -> None:
        """Before the first call is served, so that no GPU in use is given away."""
        self._clear_earlier_boots()
        for uid in self._known_uids():
            self._mend(uid)

    def turn(self) -> None:
        with self._trying(""):
            self._clear_earlier_boots()
            uids, prepared = self._known_uids(), self._ledger.prepared_uids()
            self._complaints = {u: c for u, c in self._complaints.items() if u in {"", *uids}}
            if is_audit := time.monotonic() >= self._next_audit:
                self._next_audit = time.monotonic() + AUDIT_SECONDS
                self._unasked = set(uids)
            for uid in uids if is_audit else uids - prepared:
                self._mend(uid)
            for uid in uids - prepared:
                self._finish_undo(uid)
            for uid in self.drift.unconfirmed(prepared):
                with self._trying(uid):
                    self.drift.check(uid)
            self.drift.update_troubles(prepared)
            self._release_departed(uids)

    def _known_uids(self) -> set[str]:
        uids = self._ledger.uids() | claim_spec.claims_with_specs(self._node.site.cdi_root)
        return {uid for uid in uids if ClaimRef(uid).has_valid_uid}

    def _clear_earlier_boots(self) -> None:
        """Their specs outlive them in a CDI folder that is on disk."""
        uids = {uid for folder in self._boot.earlier() for uid in Ledger(folder).uids()}
        left = {uid for uid in uids if ClaimRef(uid).has_valid_uid}
        for uid in set(left):
            with self._trying(uid), self._locked(uid) as deadline:
                if not (self._ledger.is_prepared(uid) or self._ledger.is_unfinished(uid)):
                    claim_spec.WriteSpec(uid, self._node.site.cdi_root).undo(self._node, deadline)
                left.remove(uid)
        if not left:
            self._boot.forget_earlier()

    def _mend(self, uid: str) -> None:
        """Give the claim a whole record, and the holds that the record lists."""
        with contextlib.suppress(*errors.EXPECTED):
            if (record := self._ledger.read(uid)) and not self._ledger.lacks_holds(record):
                return
        with self._trying(uid), self._locked(uid):
            if (record := self._lifecycle.recall(uid)) and self._ledger.is_prepared(uid):
                self._ledger.restore_holds(record)
                self._unasked.add(uid)

    def _finish_undo(self, uid: str) -> None:
        """After a failed undo or a crash. No container uses a claim that is not prepared."""
        with self._trying(uid), self._locked(uid) as deadline:
            record = self._lifecycle.recall(uid)
            if record is None or self._ledger.is_unfinished(uid):
                self._lifecycle.release(uid, deadline)
                if record:
                    log.info("released what a claim had left", **record.claim.log_fields)

    def _release_departed(self, uids: set[str]) -> None:
        departures = self._lifecycle.departures
        self._unasked &= uids
        suspects = self._unasked | departures.among(uids)
        in_use = self._kubelet.in_use(suspects) if suspects else set()
        self._unasked -= in_use
        for uid in suspects - in_use:
            with self._trying(uid, but=PassingError):  # If the API is down, the turn ends here.
                record = self._ledger.read(uid)
                if record and self._is_abandoned(record):
                    self._release_abandoned(record.claim)
                self._unasked.discard(uid)

    def _is_abandoned(self, record: Record) -> bool:
        # The API server cannot be asked by UID alone, so then only the kubelet's word frees a GPU.
        if not record.claim.name and record.held and not self._kubelet.is_visible():
            return False
        deadline = Deadline.after(UNDO_SECONDS)
        if record.claim.uid in self._unasked:
            self._lifecycle.departures.seconds_gone(record.claim, deadline)
        # The local checks come first, so that a claim that has to stay costs no request.
        is_old = self._lifecycle.departures.is_older(record.claim.uid, GRACE_SECONDS)
        return is_old and not self._may_be_in_use(record, deadline)

    def _may_be_in_use(self, record: Record, deadline: Deadline) -> bool:
        """NVML knows nothing of what is passed through."""
        passed = {part.gpu_uuid for part in record.parts if function.is_named(part.device)}
        steps = (step for step in record.steps if isinstance(step, GpuStep))
        told = {s.gpu_uuid: used for s in steps if (used := s.is_in_use(self._node)) is not None}
        return any(told.values()) or any(
            self._node.hardware.may_be_in_use(gpu, record.slices_on(gpu), deadline)
            for gpu in {*record.held} - passed - told.keys()
        )

    def _release_abandoned(self, claim: ClaimRef) -> None:
        with self._locked(claim.uid) as deadline:
            # It may have been allocated and prepared again since it was asked about.
            gone = self._lifecycle.departures.seconds_gone(claim, deadline)
            if gone is not None and gone >= GRACE_SECONDS:
                self._lifecycle.release(claim.uid, deadline)
                log.warning("released an abandoned claim", **claim.log_fields)
                self._events.normal("ClaimReleased", f"released the abandoned claim {claim}")

    @contextlib.contextmanager
    def _locked(self, uid: str) -> Iterator[Deadline]:
        deadline = Deadline.after(UNDO_SECONDS)
        with self._lifecycle.lock_claim(uid, deadline):
            yield deadline

    @contextlib.contextmanager
    def _trying(self, uid: str, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """One claim's trouble is logged once, and does not stop the work on the others."""
        try:
            yield
        except errors.EXPECTED as error:
            if isinstance(error, but):
                raise
            cause = errors.explain(error)
            if self._complaints.get(uid) != cause:
                log.error(
                    "the sweep will try again", **self._ledger.claim(uid).log_fields, error=cause
                )
            self._complaints[uid] = cause
