"""Prepare and unprepare."""

import contextlib
import dataclasses
from collections.abc import Iterator

from gpu_dra import errors
from gpu_dra.claims import plan
from gpu_dra.claims.claim import Allocation, ClaimRef
from gpu_dra.claims.demand import Demand
from gpu_dra.claims.departures import ClaimSource, Departures
from gpu_dra.claims.holders import HeldError, Holders
from gpu_dra.claims.inherit import plan as inherited
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.plan import Plan
from gpu_dra.claims.recall import Recall
from gpu_dra.claims.record import Grant, Record
from gpu_dra.deadline import Deadline
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.step import Node, in_stages
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.locks import Locks

# An undo that nobody waits for has its own time: the call's may be used up.
UNDO_SECONDS = 5.0
_ASK_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Lifecycle:
    node: Node
    ledger: Ledger
    holders: Holders
    recall: Recall
    locks: Locks
    source: ClaimSource
    departures: Departures

    def prepare(self, claim: ClaimRef, deadline: Deadline) -> tuple[Grant, ...]:
        if not claim.has_valid_uid:
            raise PluginError(f"{claim.uid!r} is not a UID that Kubernetes makes")
        # Held across the fetch, so that an unprepare cannot overtake a slow prepare.
        with self.lock_claim(claim.uid, deadline):
            allocation = plan.own_part(self.source.fetch(claim, deadline), self.node.name)
            self.departures.forget(claim.uid)
            earlier = self.recall(claim.uid)
            if earlier and self.ledger.is_unfinished(claim.uid):
                self.release(claim.uid, deadline)
                earlier = None

            def attempt() -> tuple[Grant, ...]:
                planned = self._plan(claim, allocation, earlier, deadline)
                self._take(planned, earlier, deadline)
                return planned.record.grants

            return deadline.retry(attempt)

    def unprepare(self, claim: ClaimRef, deadline: Deadline) -> None:
        if claim.has_valid_uid:  # No other was ever prepared.
            with self.lock_claim(claim.uid, deadline):
                self.release(claim.uid, deadline)

    def release(self, uid: str, deadline: Deadline) -> None:
        """The caller holds the claim's lock."""
        if record := self.recall(uid):
            self.ledger.mark_unfinished(uid)
            # Between attempts, the GPUs are free for other claims.
            deadline.retry(lambda: self._undo_locked(record, deadline))
        else:  # A crash may have left half of a first write.
            WriteSpec(uid, self.node.site.cdi_root).undo(self.node, deadline)
            self.ledger.remove(uid, set())

    def lock_claim(self, uid: str, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
        return self.locks.hold([f"claim {uid}"], deadline)

    def _plan(
        self, claim: ClaimRef, allocation: Allocation, earlier: Record | None, deadline: Deadline
    ) -> Plan:
        names = {result.device for result in allocation.results}
        snapshot, site = self.node.checks.snapshot_with(names, deadline), self.node.site
        if earlier and earlier.is_inherited:
            planned = inherited.again(claim, allocation, snapshot, site, earlier)
        else:
            parts = earlier.parts if earlier else ()
            planned = plan.plan(Demand.of(claim, allocation, snapshot, site, parts))
        if earlier:
            plan.check_unchanged(earlier, planned.record)
        else:
            self.node.checks.require_untaken(planned.devices)
        return planned

    def _take(self, planned: Plan, earlier: Record | None, deadline: Deadline) -> None:
        record = planned.record
        # Before the GPUs are locked, so that one that hangs holds up no unprepare.
        self.node.checks.require_healthy(planned.devices, deadline)
        with self._awaiting_departed_holders(deadline), self.locks.hold(record.gpu_uuids, deadline):
            self.holders.require_free(record.claim, planned.wants, is_repeat=bool(earlier))
            deadline.check()
            if earlier:  # No rollback: a running pod may be using what is there.
                for outdated in plan.outdated_steps(earlier, record):
                    outdated.undo(self.node, deadline)
                self._apply(record, deadline, prepared=True)
            else:
                with self._rollback_on_error(record):
                    self._apply(record, deadline, prepared=False)
                    self.ledger.mark_prepared(record.claim.uid)

    def _apply(self, record: Record, deadline: Deadline, *, prepared: bool) -> None:
        self.ledger.write(record, prepared=prepared)
        in_stages(record.steps, lambda step: step.apply(self.node, deadline))
        self._announce(record)

    def _undo_locked(self, record: Record, deadline: Deadline) -> None:
        with self.locks.hold(record.gpu_uuids, deadline):
            self._undo(record, deadline)

    def _undo(self, record: Record, deadline: Deadline) -> None:
        """Stop at the first failure: the record and the holds stay until nothing else does."""
        in_stages(record.steps[::-1], lambda step: step.undo(self.node, deadline))
        self.ledger.remove(record.claim.uid, record.gpu_uuids)
        self._announce(record)

    def _announce(self, record: Record) -> None:
        """What is offered can depend on shares, and a function on whether its GPU is held."""
        if any(part.share for part in record.parts) or self.node.inventory.snapshot.functions:
            self.node.inventory.wake_listeners()

    @contextlib.contextmanager
    def _rollback_on_error(self, record: Record) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            try:
                deadline = Deadline.after(UNDO_SECONDS)
                deadline.retry(lambda: self._undo(record, deadline))
            except errors.EXPECTED as error:
                raise PluginError(
                    f"{errors.explain(cause)}; the rollback failed too and will be retried: "
                    f"{errors.explain(error)}"
                ) from cause
            raise

    @contextlib.contextmanager
    def _awaiting_departed_holders(self, deadline: Deadline) -> Iterator[None]:
        """After a forced deletion the next claim comes first, and the old one's release follows."""
        try:
            yield
        except HeldError as error:
            asking = Deadline.after(min(_ASK_SECONDS, deadline.remaining()))
            is_leaving = False
            with contextlib.suppress(PluginError):
                named = (holder for holder in error.holders if holder.name)
                is_leaving = any(self.departures.seconds_gone(h, asking) is not None for h in named)
            if not is_leaving:
                raise
            raise PassingError(str(error)) from error
