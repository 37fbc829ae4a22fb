"""What a call asks about the GPUs. The answers come from the hardware, not from the last scan."""

import dataclasses
from collections.abc import Sequence

from gpu_dra import nvml
from gpu_dra.background import side_by_side
from gpu_dra.deadline import Deadline
from gpu_dra.devices import reading
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.health import WELL, Fault
from gpu_dra.devices.health_store import HealthStore
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.session import Session
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.survey import Surveyor
from gpu_dra.errors import PassingError, PluginError


@dataclasses.dataclass(frozen=True)
class Checks:
    inventory: Inventory
    session: Session
    surveyor: Surveyor
    store: HealthStore

    def snapshot_with(self, names: set[str], deadline: Deadline) -> Snapshot:
        """A fresh one if the last is of another driver, or lacks a device that may be back."""
        snapshot = self.inventory.snapshot
        if names <= snapshot.gpus.keys() and not self.session.driver_changed():
            return snapshot

        def look_again() -> Snapshot:
            fresh = self.inventory.fresh(deadline)
            if fresh.is_pending and (missing := ", ".join(sorted(names - fresh.gpus.keys()))):
                raise PassingError(
                    f"NVML has not told of {missing} yet; the kubelet will call again"
                )
            return fresh

        return deadline.retry(look_again)

    def require_healthy(self, gpus: Sequence[Gpu], deadline: Deadline) -> None:
        side_by_side(lambda gpu: self._require_healthy(gpu, deadline), gpus)

    def may_be_in_use(self, uuid: str, deadline: Deadline) -> bool:
        """True also if NVML cannot tell. A GPU that has left the bus is not in use."""
        snapshot = self.inventory.snapshot
        index = next((i for i, entry in enumerate(snapshot.found) if entry.uuid == uuid), None)
        if index is None:
            return snapshot.versions is None or not all(entry.uuid for entry in snapshot.found)
        try:
            return self.surveyor.call(index, lambda: nvml.Handle(index).has_processes(), deadline)
        except PluginError:
            return True

    def _require_healthy(self, gpu: Gpu, deadline: Deadline) -> None:
        device = f"device {gpu.name} ({gpu.uuid})"
        try:
            fault = deadline.retry(lambda: self._fault_now(gpu, deadline))
        except PluginError as error:
            self.inventory.want_scan()
            if not reading.failure(error).lost:
                raise PluginError(
                    f"{device} is not usable: {error}; "
                    "check it with nvidia-smi on the node, or delete the pod to get another GPU"
                ) from error
            fault = WELL.after_failure(str(error), lost=True).fault
        if fault:
            raise PluginError(
                f"{device} is unhealthy: {fault.message}; "
                "reset or replace it, or delete the pod to get another GPU"
            )

    def _fault_now(self, gpu: Gpu, deadline: Deadline) -> Fault | None:
        health = self.store.read(gpu.uuid).health
        if health.fault:
            self.inventory.fresh(deadline)  # It may have just been repaired.
            health = self.store.read(gpu.uuid).health
        if health.fault:
            return health.fault
        try:
            vitals = self.surveyor.call(gpu.index, lambda: reading.probe(gpu), deadline)
        except PassingError:
            self.inventory.want_scan()  # Perhaps it is still spared for a fault that was cleared.
            raise
        if fault := health.after_vitals(vitals).fault:
            self.inventory.want_scan()
        return fault
