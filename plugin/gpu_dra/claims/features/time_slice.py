"""Sets a whole GPU's time slice. NVML has no public call for it."""

import re
from collections.abc import Iterator
from typing import ClassVar

from gpu_dra.claims.claim import Result
from gpu_dra.claims.config import GpuSharing
from gpu_dra.claims.demand import Demand, Need
from gpu_dra.deadline import Deadline
from gpu_dra.devices import compute_mode, smi
from gpu_dra.devices.step import Node, Setting
from gpu_dra.errors import PluginError

INTERVALS = ("Default", "Short", "Medium", "Long")


def needs(demand: Demand) -> Iterator[Need]:
    for use in demand.uses:
        # A partition has no time slice of its own.
        if isinstance(sharing := use.sharing, GpuSharing) and sharing.interval:
            yield need(demand.claim.uid, use.result, use.device.gpu.uuid, sharing.interval)


def need(claim_uid: str, result: Result, gpu_uuid: str, interval: str) -> Need:
    steps = (
        compute_mode.SetComputeMode(claim_uid, gpu_uuid, compute_mode.DEFAULT),
        SetTimeSlice(claim_uid, gpu_uuid, interval),
    )
    return Need(result, steps, terms="" if interval == "Default" else f"time slice {interval}")


class SetTimeSlice(Setting, frozen=True, tag="time-slice"):
    default: ClassVar[str] = INTERVALS[0]

    @property
    def key(self) -> str:
        return "time-slice"

    def sharing_of(self, device: str, gpu_uuid: str) -> str | None:
        return f"time slice {self.value}" if gpu_uuid == self.gpu_uuid else None

    def read(self, node: Node, deadline: Deadline) -> str:
        listing = self._policy(node, deadline, "--list")
        if match := re.search(rf"Timeslice +({'|'.join(INTERVALS)})\b", listing):
            return match[1]
        raise PluginError(
            f"nvidia-smi lists no time slice for {self.gpu_uuid} ({listing[-200:]!r}); "
            "if this GPU has none, remove the config"
        )

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        # With the few seconds of a rollback or the sweep, a slow nvidia-smi would never finish.
        super().revert(memo, node, Deadline.after(2 * smi.SECONDS))

    def write(self, value: str, node: Node, deadline: Deadline) -> None:
        self._policy(node, deadline, "--set-timeslice", str(INTERVALS.index(value)))

    def _policy(self, node: Node, deadline: Deadline, *arguments: str) -> str:
        # For its errors, which tell a GPU that is lost from one that is gone.
        node.hardware.call(self.gpu_uuid, lambda _: None, deadline)
        try:
            seconds = min(smi.SECONDS, deadline.remaining())
            return smi.run(
                node.roots.driver, seconds, "compute-policy", "-i", self.gpu_uuid, *arguments
            )
        except PluginError as error:
            raise PluginError(
                f"cannot set the time slice of {self.gpu_uuid}: {error}; "
                "try nvidia-smi compute-policy on the node"
            ) from error
