"""Gives each of the Go plugin's claims a record, after which it is a claim like any other."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from gpu_cdi import atomic
from gpu_dra import errors, log
from gpu_dra.claims.claim import UID, Allocation, ClaimRef
from gpu_dra.claims.inherit import checkpoint, estate, plan
from gpu_dra.claims.inherit.checkpoint import Checkpoint, Entry
from gpu_dra.claims.inherit.estate import Estate
from gpu_dra.claims.inherit.steps import InCheckpoint, MpsDeployment
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.plan import check_unchanged
from gpu_dra.claims.record import FORMAT_VERSION, Record, in_order
from gpu_dra.deadline import Deadline
from gpu_dra.devices import claim_spec
from gpu_dra.devices.allocatable import gpu_name
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.mig import MakeInstance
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
        adopt: Callable[[str], object]
        try:
            found = self._read()
            uids = set(found.claims)
            adopt = self.adopt if found.is_of_this_boot else self._adopt_daemons
            if not found.is_of_this_boot:
                uids = {uid for uid in uids if self._daemons(uid, Entry())}
        except checkpoint.DamagedError as error:
            uids, adopt = claim_spec.claims_with_specs(self.node.site.cdi_root), self._adopt_spec
            log.error("the Go plugin's claims are known only from their specs", error=error)
        if new := sorted(uid for uid in uids if UID.fullmatch(uid) and not self._is_known(uid)):
            scan()
            for uid in new:
                with self.locks.hold([f"claim {uid}"], Deadline.after(_SECONDS)):
                    if not self._is_known(uid):
                        adopt(uid)
            scan()

    def adopt(self, uid: str) -> Record | None:
        """None if the claim is not the Go plugin's. The caller holds its lock."""
        try:
            found = self._read()  # Anew, as another instance may have just released the claim.
        except checkpoint.DamagedError:
            return None
        if not found.is_of_this_boot or (entry := found.claims.get(uid)) is None:
            return None
        claim, snapshot = self._named(uid, entry), self.node.inventory.snapshot
        daemons, slots = self._daemons(uid, entry), function.addresses(self.node.roots.host)
        left = Estate(claim, entry, snapshot, daemons, self.had_dynamic_mig, slots)
        spec = WriteSpec(uid, self.node.site.cdi_root)
        record = left.record(InCheckpoint(uid, str(self.file)), spec)
        prepared = entry.is_complete and not self.ledger.is_unfinished(uid)
        with self.locks.hold(record.gpu_uuids, Deadline.after(_SECONDS)):
            for step in record.steps:
                if isinstance(step, MakeInstance):
                    step.enter(self.node, left.memo(step))
                elif isinstance(step, GpuStep):  # The Go plugin keeps no earlier values.
                    step.enter(self.node, change.memo if (change := step.change(self.node)) else "")
            self.ledger.write(record, prepared=prepared)
        if prepared and not os.path.exists(spec.file):
            self._restore_spec(record, left.allocation)
        self._announce(record)
        return record

    def _adopt_daemons(self, uid: str) -> None:
        """Only Deployments outlive a boot. The sweep undoes a record that is unfinished."""
        steps = tuple(self._daemons(uid, Entry()))
        self.ledger.write(Record(FORMAT_VERSION, ClaimRef(uid), (), (), steps), prepared=False)

    def _adopt_spec(self, uid: str) -> None:
        spec, snapshot = WriteSpec(uid, self.node.site.cdi_root), self.node.inventory.snapshot
        if spec.stored_annotations() != {}:
            return  # It is our own, and has a better way to be rebuilt.
        text = atomic.read(spec.file).decode(errors="replace")
        uuids = {
            name: uuid
            for name in re.findall(rf"{uid}-(gpu-\d+(?:-mig-[a-z0-9-]+)?)", text)
            if (uuid := snapshot.uuids.get(gpu_name(name)))
        }
        parts = tuple(estate.part(name, uuid, snapshot) for name, uuid in uuids.items())
        held, steps = tuple(set(uuids.values())), in_order([*self._daemons(uid, Entry()), spec])
        record = Record(FORMAT_VERSION, self._named(uid, Entry()), held, (), steps, parts)
        self.ledger.write(record, prepared=True)
        self._announce(record)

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
