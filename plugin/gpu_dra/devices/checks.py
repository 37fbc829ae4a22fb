"""What a call asks about the GPUs. The answers come from the hardware, not from the last scan."""

import dataclasses
import functools
from collections.abc import Sequence

from gpu_dra.background import side_by_side
from gpu_dra.deadline import Deadline
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.device_plugin import DevicePlugin
from gpu_dra.devices.hardware import Hardware, LostError
from gpu_dra.devices.health import WELL, Health
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.journal import Journal
from gpu_dra.devices.scan import reading
from gpu_dra.devices.scan.health_store import HealthStore
from gpu_dra.devices.scan.session import Session
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.errors import PassingError, PluginError


@dataclasses.dataclass(frozen=True)
class Checks:
    inventory: Inventory
    session: Session
    hardware: Hardware
    store: HealthStore
    journal: Journal
    device_plugin: DevicePlugin

    def snapshot_with(self, names: set[str], deadline: Deadline) -> Snapshot:
        """A fresh one if the last is of another driver, or lacks a device that may be back.

        A function always gets one, since its GPU may have just changed drivers.
        """
        snapshot = self.inventory.snapshot
        if names <= snapshot.devices.keys() and not self.session.driver_changed():
            return snapshot

        def look_again() -> Snapshot:
            fresh = self.inventory.fresh(deadline)
            if fresh.is_pending and (missing := ", ".join(sorted(names - fresh.names))):
                raise PassingError(
                    f"NVML has not told of {missing} yet; the kubelet will call again"
                )
            return fresh

        return deadline.retry(look_again)

    def require_untaken(self, devices: Sequence[Allocatable]) -> None:
        taken = self.device_plugin.taken(self.inventory.snapshot.gpus.values()) if devices else {}
        for device in devices:
            if reason := taken.get(device.gpu.name):
                raise PluginError(f"device {device.name} ({device.gpu.uuid}) is taken: {reason}")

    def require_healthy(self, devices: Sequence[Allocatable], deadline: Deadline) -> None:
        by_gpu: dict[str, list[Allocatable]] = {}
        for device in devices:
            by_gpu.setdefault(device.gpu.uuid, []).append(device)
        side_by_side(lambda group: self._require_healthy(group, deadline), list(by_gpu.values()))

    def _require_healthy(self, devices: list[Allocatable], deadline: Deadline) -> None:
        """They are all of one GPU."""
        gpu = devices[0].gpu
        try:
            health = deadline.retry(lambda: self._health_now(devices, deadline))
        except PluginError as error:
            self.inventory.want_scan()
            cause = error.__cause__ if isinstance(error, LostError) else error
            if not (isinstance(cause, PluginError) and reading.failure(cause).lost):
                raise PluginError(
                    f"device {devices[0].name} ({gpu.uuid}) is not usable: {error}; "
                    "check it with nvidia-smi on the node, or delete the pod to get another GPU"
                ) from error
            health = WELL.after_failure(str(cause), lost=True)
        for device in devices:
            if fault := health.fault_in(device.slices):
                raise PluginError(
                    f"device {device.name} ({gpu.uuid}) is unhealthy: {fault.message}; "
                    "reset or replace the GPU, or delete the pod to get another"
                )

    def _health_now(self, devices: list[Allocatable], deadline: Deadline) -> Health:
        def is_sick(health: Health) -> bool:
            return any(health.fault_in(device.slices) for device in devices)

        gpu, whole = devices[0].gpu, any(device.partition is None for device in devices)
        if is_sick(health := self.store.read(gpu.uuid).health):
            self.inventory.fresh(deadline)  # It may have just been repaired.
            if is_sick(health := self.store.read(gpu.uuid).health):
                return health
        probe = functools.partial(reading.probe, gpu, self.journal, whole=whole)
        health = health.after_vitals(self.hardware.call(gpu.uuid, probe, deadline))
        if health.fault:
            self.inventory.want_scan()
        return health
