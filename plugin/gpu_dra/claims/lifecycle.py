"""Prepare and unprepare."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from gpu_dra import errors, log
from gpu_dra.claims import plan
from gpu_dra.claims.claim import Allocation, ClaimRef
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.record import Grant, Record
from gpu_dra.deadline import Deadline
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.step import Node, Step
from gpu_dra.errors import PluginError
from gpu_dra.locks import Locks

SWEEP_SECONDS = 10.0
# An undo that nobody waits for has its own time: the call's may be used up.
_UNDO_SECONDS = 5.0

Fetch = Callable[[ClaimRef, Deadline], Allocation]


class Lifecycle:
    def __init__(self, node: Node, ledger: Ledger, locks: Locks, fetch: Fetch) -> None:
        self._node = node
        self._ledger = ledger
        self._locks = locks
        self._fetch = fetch

    def prepare(self, claim: ClaimRef, deadline: Deadline) -> tuple[Grant, ...]:
        if not claim.has_valid_uid:
            raise PluginError(f"{claim.uid!r} is not a UID that Kubernetes makes")
        # Held across the fetch, so that an unprepare cannot overtake a slow prepare.
        with self._lock_claim(claim.uid, deadline):
            record = self._plan(claim, deadline)
            is_repeat = self._ledger.is_prepared(claim.uid)
            if earlier := self._ledger.read(claim.uid):
                if is_repeat:
                    plan.check_unchanged(earlier, record)
                else:
                    self._release(claim.uid, deadline)
            self._check_health(record, deadline)
            with self._lock_gpus(record.gpu_uuids, deadline):
                self._check_holders(record)
                deadline.check()
                if is_repeat:  # No rollback: a running pod may be using what is there.
                    self._apply(record, deadline, prepared=True)
                else:
                    with self._rollback_on_error(record):
                        self._apply(record, deadline, prepared=False)
                        self._ledger.mark_prepared(claim.uid)
            return record.grants

    def unprepare(self, claim: ClaimRef, deadline: Deadline) -> None:
        if claim.has_valid_uid:  # No other was ever prepared.
            with self._lock_claim(claim.uid, deadline):
                self._release(claim.uid, deadline)

    def sweep(self) -> None:
        """Undo what a failed undo, a crash or an earlier boot left. No container uses it."""
        released = [self._release_leftover(uid) for uid in self._ledger.leftovers()]
        if all(released):
            self._ledger.forget_earlier_boots()

    def _plan(self, claim: ClaimRef, deadline: Deadline) -> Record:
        allocation = self._fetch(claim, deadline)
        names = (result.device for result in plan.own_results(allocation, self._node.name))
        snapshot = self._node.inventory.including(names, deadline)
        return plan.plan(claim, allocation, self._node.name, snapshot)

    def _check_health(self, record: Record, deadline: Deadline) -> None:
        """Before the GPUs are locked, so that one that hangs holds up no unprepare."""
        inventory = self._node.inventory
        for gpu_uuid, device in record.held.items():  # Admin access gets in, to diagnose.
            gpu = inventory.snapshot.gpu(device)
            if gpu.uuid != gpu_uuid:
                raise PluginError(f"device {device} has just changed; the kubelet will call again")
            inventory.check(gpu, deadline)

    def _check_holders(self, record: Record) -> None:
        for gpu_uuid, device in record.held.items():
            for holder in self._ledger.holders(gpu_uuid):
                if holder.uid != record.claim.uid:
                    raise PluginError(
                        f"device {device} ({gpu_uuid}) is held by claim {holder} "
                        f"(UID {holder.uid}); it is free once that claim's pods have ended"
                    )

    def _apply(self, record: Record, deadline: Deadline, *, prepared: bool) -> None:
        self._ledger.write(record, prepared=prepared)
        for step in record.steps:
            step.apply(self._node, deadline)

    def _release(self, uid: str, deadline: Deadline) -> None:
        if record := self._ledger.read(uid):
            gpu_uuids, steps = record.gpu_uuids, record.steps
        else:
            # The node is the truth: a lost record must not leave a spec or a hold behind.
            gpu_uuids, steps = self._ledger.gpus_held_by(uid), (WriteSpec(uid),)
        with self._lock_gpus(gpu_uuids, deadline):
            self._ledger.mark_unfinished(uid)
            self._undo(uid, gpu_uuids, steps, deadline)

    def _undo(
        self, uid: str, gpu_uuids: set[str], steps: tuple[Step, ...], deadline: Deadline
    ) -> None:
        """Stop at the first failure: the record and the holds stay until nothing else does."""
        for step in reversed(steps):
            step.undo(self._node, deadline)
        self._ledger.remove(uid, gpu_uuids)

    @contextlib.contextmanager
    def _rollback_on_error(self, record: Record) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            deadline = Deadline.after(_UNDO_SECONDS)
            try:
                self._undo(record.claim.uid, record.gpu_uuids, record.steps, deadline)
            except errors.EXPECTED as error:
                raise PluginError(
                    f"{errors.explain(cause)}; the rollback failed too and will be retried: "
                    f"{errors.explain(error)}"
                ) from cause
            raise

    def _release_leftover(self, uid: str) -> bool:
        deadline = Deadline.after(_UNDO_SECONDS)
        claim = ClaimRef(uid)
        try:
            with self._lock_claim(uid, deadline):
                if not self._ledger.is_prepared(uid):
                    if record := self._ledger.read(uid):
                        claim = record.claim
                    self._release(uid, deadline)
                    log.info("released what a claim had left", **claim.log_fields)
        except errors.EXPECTED as error:
            log.error("cannot release a claim yet", **claim.log_fields, error=errors.explain(error))
            return False
        return True

    def _lock_claim(self, uid: str, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
        return self._locks.hold([f"claim {uid}"], deadline)

    def _lock_gpus(
        self, gpu_uuids: Iterable[str], deadline: Deadline
    ) -> contextlib.AbstractContextManager[None]:
        return self._locks.hold(gpu_uuids, deadline)
