"""Notices hardware that has changed under a prepared claim.

A spec names hardware by numbers, so a restarted container gets whatever has those numbers now.
"""

import contextlib
from collections.abc import Mapping

from gpu_dra import errors, log
from gpu_dra.claims import label
from gpu_dra.claims.lifecycle import UNDO_SECONDS, Lifecycle
from gpu_dra.deadline import Deadline
from gpu_dra.devices import claim_spec, layout
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.hardware import GoneError
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.target import Target
from gpu_dra.events import Events

BROKEN = "it was destroyed, or its CDI spec removed; delete its pods"


class Drift:
    """One thread calls it, and any may read `troubles`."""

    def __init__(self, lifecycle: Lifecycle, events: Events) -> None:
        self._lifecycle = lifecycle
        self._ledger = lifecycle.ledger
        self._node = lifecycle.node
        self._events = events
        self._hardware: object = None
        self._confirmed: set[str] = set()
        self.troubles: Mapping[str, str] = {}
        """The held partitions that have no spec, by name. It is replaced whole."""

    def unconfirmed(self, prepared: set[str]) -> set[str]:
        """The claims whose specs have not been seen to agree with the last scan."""
        snapshot = self._node.inventory.snapshot
        hardware = snapshot.uuids, snapshot.instances, _minors(snapshot)
        self._confirmed &= prepared if hardware == self._hardware else set()
        self._hardware = hardware
        return prepared - self._confirmed

    def check(self, uid: str) -> None:
        deadline = Deadline.after(UNDO_SECONDS)
        if not self._differences(uid, deadline):
            return
        with self._lifecycle.lock_claim(uid, deadline):
            if differences := self._differences(uid, deadline):
                WriteSpec(uid, self._node.site.cdi_root).undo(self._node, deadline)
                claim = self._ledger.claim(uid)
                cause = f"{', '.join(differences)}; delete the claim's pods"
                log.error("withdrew a claim's CDI spec", **claim.log_fields, error=cause)
                self._events.warning("GPUMoved", f"withdrew the CDI spec of claim {claim}: {cause}")

    def update_troubles(self, prepared: set[str]) -> None:
        broken: list[str] = []
        for uid in prepared - claim_spec.claims_with_specs(self._node.site.cdi_root):
            with contextlib.suppress(*errors.EXPECTED):
                # It may be in the middle of its unprepare.
                if (record := self._ledger.read(uid)) and self._ledger.is_prepared(uid):
                    broken += (part.device for part in record.parts if part.slices)
        self.troubles = dict.fromkeys(broken, BROKEN)

    def _differences(self, uid: str, deadline: Deadline) -> list[str]:
        annotations = WriteSpec(uid, self._node.site.cdi_root).stored_annotations() or {}
        meant, snapshot = label.uuids_by_gpu(annotations), self._node.inventory.snapshot
        if moved := [gpu for gpu, uuid in meant.items() if snapshot.uuids.get(gpu, uuid) != uuid]:
            return [f"{gpu} now means another GPU" for gpu in moved]
        # A GPU that comes back from VFIO keeps its name, but not always its node.
        steps, minors = self._ledger.read_or_blank(uid).steps, _minors(snapshot)
        for device in (
            d for s in steps if annotations and isinstance(s, WriteSpec) for d in s.devices
        ):
            if (
                isinstance(t := device.target, Target)
                and t.minor != minors.get(t.gpu_uuid)
                and t.minor in minors.values()
            ):
                return [f"the node of {t.name} now opens another GPU"]
        # The scan may be older than an instance, so the GPU itself is asked about these.
        unseen = [
            pair for pair in claim_spec.instances(annotations) if pair[1] not in snapshot.instances
        ]
        if not unseen:
            self._confirmed.add(uid)
        lost = (
            target for target, identity in unseen if self._identity(target, deadline) != identity
        )
        return [f"{target.name} was destroyed" for target in lost]

    def _identity(self, target: Target, deadline: Deadline) -> str | None:
        with contextlib.suppress(GoneError):
            if instance := target.instance(self._node, deadline):
                return layout.identity(instance)
        return None


def _minors(snapshot: Snapshot) -> dict[str, int]:
    """By UUID. What is known of a GPU that does not answer may be from before its rebind."""
    silent = {name for name, fault in snapshot.faults.items() if fault.unreachable}
    return {gpu.uuid: gpu.minor for gpu in snapshot.gpus.values() if gpu.name not in silent}
