"""Keeps a snapshot of the node's GPUs, and asks a GPU whether it is well right now."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent import futures

from gpu_cdi import libraries
from gpu_cdi.roots import Roots
from gpu_dra import errors, log, nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices import gpu as gpus
from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.devices.lane import Lane
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot
from gpu_dra.errors import PluginError

SCAN_SECONDS = 5.0
# How long a scan waits for its slowest GPU. A later answer goes into a later snapshot.
PATIENCE_SECONDS = 3.0


class Inventory:
    """One thread scans. All others read `snapshot`, which a scan replaces whole."""

    def __init__(
        self, roots: Roots, load_library: Callable[[str], object], excluded: frozenset[str]
    ) -> None:
        self._roots = roots
        self._load_library = load_library
        self._excluded = excluded
        self._initialised = False
        self._lanes: tuple[Lane, ...] = ()
        self._unanswered: dict[int, futures.Future[Gpu | Withheld]] = {}
        self._scan_wanted = threading.Event()
        self._scanned = threading.Condition()
        self._scans_begun = self._scans_ended = 0
        self.snapshot = UNSCANNED

    def including(self, names: Iterable[str], deadline: Deadline) -> Snapshot:
        """The snapshot, or a fresh one if it lacks a device: that may have just come back."""
        if (snapshot := self.snapshot).gpus.keys() >= set(names):
            return snapshot
        with self._scanned:
            # The first scan is as fresh as any.
            awaited = self._scans_begun + 1 if self._scans_ended else 1
            self._scan_wanted.set()
            deadline.wait(
                functools.partial(self._scanned.wait_for, lambda: self._scans_ended >= awaited),
                "NVML to list the GPUs",
            )
        return self.snapshot

    def check(self, gpu: Gpu, deadline: Deadline) -> None:
        """Ask the hardware, not the snapshot."""
        lane = self._lanes[gpu.index]
        try:
            deadline.retry(lambda: lane.call(lambda: gpus.probe(gpu), deadline))
        except PluginError as error:
            self._scan_wanted.set()
            lost = isinstance(error, nvml.NvmlError) and error.code == "GPU_IS_LOST"
            raise PluginError(
                f"device {gpu.name} ({gpu.uuid}) is {'lost' if lost else 'not usable'}: {error}; "
                "check it with nvidia-smi on the node, or delete the pod to get another GPU"
            ) from error

    def await_next_scan(self) -> None:
        self._scan_wanted.wait(SCAN_SECONDS)

    def scan(self) -> bool:
        """Replace the snapshot, and tell whether it changed."""
        with self._scanned:
            self._scan_wanted.clear()
            self._scans_begun += 1
        before, after = self.snapshot, self._read_node()
        with self._scanned:
            self.snapshot = after
            self._scans_ended += 1
            self._scanned.notify_all()
        if after != before:
            self._log_changes(before, after)
        return after != before

    def _read_node(self) -> Snapshot:
        try:
            self._initialise()
            versions, count = nvml.versions(), nvml.gpu_count()
        except errors.EXPECTED as error:
            if isinstance(error, nvml.BusyError) and self.snapshot.versions:
                return self.snapshot
            advice = "install the NVIDIA driver, or set NVIDIA_DRIVER_ROOT to where it is"
            return Snapshot(problem=f"NVML does not work: {error}; {advice}")
        self._lanes += tuple(Lane(f"nvml-{index}") for index in range(len(self._lanes), count))
        asked = {
            index: self._lanes[index].submit(
                functools.partial(gpus.read, index, self._roots.host, self._excluded)
            )
            for index in range(count)
            if index not in self._unanswered
        }
        self._unanswered.update(asked)
        futures.wait(asked.values(), PATIENCE_SECONDS)
        return Snapshot(versions, found=tuple(map(self._answer, range(count))))

    def _initialise(self) -> None:
        if not self._initialised:
            root = self._roots.driver
            nvml.use_library(self._load_library(str(root.here(libraries.find_nvml(root)))))
            nvml.init()
            self._initialised = True

    def _answer(self, index: int) -> Gpu | Withheld:
        known = self.snapshot.found[index] if index < len(self.snapshot.found) else None
        unnamed = f"NVML index {index}"
        try:
            if self._unanswered[index].done():
                return self._unanswered.pop(index).result()
            self._lanes[index].check_alive()
        except nvml.BusyError:
            pass
        except errors.EXPECTED as error:
            if isinstance(known, Gpu):
                return dataclasses.replace(known, fault=str(error))
            return Withheld(unnamed, str(error))
        return known or Withheld(unnamed, "it has not answered yet")

    def _log_changes(self, before: Snapshot, after: Snapshot) -> None:
        if after.problem:
            log.error("no GPU is offered", error=after.problem)
            return
        seen: set[str] = set()
        for entry in after.found:
            is_new = entry not in before.found
            if isinstance(entry, Withheld):
                seen |= entry.identifiers
                if is_new:
                    log.warning("a GPU is not offered", device=entry.name, reason=entry.reason)
            elif is_new and entry.fault:
                log.error("a GPU has failed", device=entry.name, uuid=entry.uuid, error=entry.fault)
            elif is_new:
                log.info(
                    "found a GPU", device=entry.name, uuid=entry.uuid, model=entry.product_name
                )
        if unmatched := self._excluded - seen:
            log.warning(
                "--exclude-gpus names GPUs not found here", gpus=",".join(sorted(unmatched))
            )
