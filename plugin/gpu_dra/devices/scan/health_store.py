"""What is known of this boot's GPUs, in files below `<boot id>/health/`.

    <GPU UUID>.json   its health, unless it is simply well
    roster.json       the GPUs last seen, so that one that is lost keeps its name over a restart

They are shared with a second plugin, and with `clear-fault`.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpu_cdi import atomic
from gpu_dra import errors, log
from gpu_dra.deadline import Deadline
from gpu_dra.devices import xids
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.health import WELL, Health, now
from gpu_dra.devices.scan.roster import Roster
from gpu_dra.events import Events
from gpu_dra.locks import Locks

FORMAT_VERSION = 1
_LOCK_SECONDS = 1.0
_ROSTER = "roster"


class Entry(msgspec.Struct, frozen=True):
    version: int
    health: Health
    changed_at: float = 0
    """On the monotonic clock, which all processes of one boot share."""


_WELL = Entry(FORMAT_VERSION, WELL)
# A file means that something was wrong, so one that cannot be read does not mean well.
_DAMAGED = Entry(FORMAT_VERSION, Health(xid=xids.UNKNOWN_XID))


class StoredHealth:
    """The side that only reads. Files are replaced whole, so it needs no lock."""

    def __init__(self, boot_folder: Path) -> None:
        self._folder = boot_folder / "health"

    def read(self, uuid: str) -> Entry:
        try:
            return msgspec.json.decode(atomic.read(self._file(uuid)), type=Entry)
        except (FileNotFoundError, NotADirectoryError):
            return _WELL
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return _DAMAGED

    def roster(self) -> Roster:
        try:
            return msgspec.json.decode(atomic.read(self._file(_ROSTER)), type=Roster)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return Roster()  # The next scan writes it again.

    def _file(self, uuid: str) -> str:
        return f"{self._folder}/{uuid}.json"


class HealthStore(StoredHealth):
    def __init__(self, boot_folder: Path, locks: Locks, events: Events) -> None:
        super().__init__(boot_folder)
        self._locks = locks
        self._events = events
        # A full disk must not hide a fault. Each entry is replaced whole.
        self._unsaved: dict[str, Entry] = {}

    def read(self, uuid: str) -> Entry:
        return self._unsaved.get(uuid) or super().read(uuid)

    def save_roster(self, roster: Roster) -> None:
        try:
            with self._lock(_ROSTER):
                atomic.write(self._file(_ROSTER), msgspec.json.encode(roster, order="sorted"))
        except errors.EXPECTED as error:
            log.error("cannot save the list of GPUs", error=errors.explain(error))

    def update(
        self, gpu: Gpu, change: Callable[[Health], Health], as_of: float | None = None
    ) -> None:
        """`as_of` is when a reading began. One from before the last change is out of date."""

        def changed(before: Entry) -> Entry:
            if as_of is not None and as_of < before.changed_at:
                return before
            return _next(before, change(before.health))

        before = self.read(gpu.uuid)
        if changed(before) == before and gpu.uuid not in self._unsaved:
            return
        try:
            with self._lock(gpu.uuid):
                after = changed(before := self.read(gpu.uuid))
                self._save(gpu.uuid, after)
                self._unsaved.pop(gpu.uuid, None)
        except errors.EXPECTED as error:
            if gpu.uuid not in self._unsaved:
                log.error("cannot save a GPU's health", uuid=gpu.uuid, error=errors.explain(error))
            after = self._unsaved[gpu.uuid] = changed(before)
        self._announce(gpu, before.health, after.health)

    def is_saved(self, uuid: str) -> bool:
        return uuid not in self._unsaved

    def remove_temporary_files(self) -> None:
        for file in self._folder.glob(f"*.json{atomic.TEMPORARY_SUFFIX}"):
            with self._lock(file.name.partition(".")[0]):
                file.unlink(missing_ok=True)

    def _save(self, uuid: str, entry: Entry) -> None:
        if entry.health == WELL:
            atomic.remove(self._file(uuid))
        else:
            atomic.write(self._file(uuid), msgspec.json.encode(entry))

    def _announce(self, gpu: Gpu, before: Health, after: Health) -> None:
        """Only the process that makes a change announces it, so two plugins tell it once."""
        if before.fault == after.fault:
            return
        device = f"device {gpu.name} ({gpu.uuid})"
        if after.fault:
            what = device if after.gpu_wide_fault else f"a MIG instance of {device}"
            self._events.warning("GPUUnhealthy", f"{what} is unhealthy: {after.fault.message}")
        else:
            self._events.normal("GPURecovered", f"{device} is healthy again")

    def _lock(self, uuid: str) -> contextlib.AbstractContextManager[None]:
        return self._locks.hold([f"the health of {uuid}"], Deadline.after(_LOCK_SECONDS))


def _next(before: Entry, health: Health) -> Entry:
    if health.fault is None:
        health = replace(health, since=None)
    elif health.since is None:
        health = replace(health, since=now())
    if health == WELL:
        return _WELL
    if health == before.health:
        return before
    return Entry(FORMAT_VERSION, health, time.monotonic())
