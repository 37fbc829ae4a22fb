"""Asks the GPUs, each in its own lane, so that none can hold up another."""

import functools
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from gpu_dra import log, nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.scan import lane, reading
from gpu_dra.devices.scan.lane import Lane
from gpu_dra.devices.scan.reading import Answered, Failed, Reading, Scope
from gpu_dra.devices.scan.session import Session
from gpu_dra.errors import PluginError

T = TypeVar("T")

# How long a survey waits for its slowest GPU. A later answer goes into a later survey.
PATIENCE_SECONDS = 1.0
# A spared GPU is open while it is examined, and cannot be reset in that moment.
EXAMINE_SECONDS = 9.0
REWATCH_SECONDS = 60.0


class Surveyor:
    """One thread calls `survey`, and any may `call`."""

    def __init__(self, session: Session, examine: Callable[[int], Reading], scope: Scope) -> None:
        """`examine` reads a GPU outside this process's session."""
        self._session = session
        self._examine = examine
        self._scope = scope
        self._lanes: tuple[Lane, ...] = ()
        self._unanswered: dict[int, futures.Future[Reading]] = {}
        self._examined_at: dict[int, float] = {}
        self._busy_since: dict[int, float] = {}
        self._unwatched: dict[str, float] = {}
        """When to try again. Each entry is touched by its GPU's lane alone."""

    def survey(
        self, count: int, spared: frozenset[int], lent: set[int], *, thorough: bool
    ) -> list[Reading | None]:
        """None for a GPU of which there is no news. `thorough` examines every spared one.

        Those that are lent are not even examined.
        """
        self._lanes += tuple(Lane(f"nvml-{index}") for index in range(len(self._lanes), count))
        asked, now = {}, time.monotonic()
        for index in set(range(count)) - self._unanswered.keys() - lent:
            if index not in spared:
                asked[index] = self._lanes[index].submit(functools.partial(self.read, index))
            elif (
                thorough or now - self._examined_at.get(index, -EXAMINE_SECONDS) >= EXAMINE_SECONDS
            ):
                self._examined_at[index] = now
                asked[index] = self._lanes[index].submit(functools.partial(self._examine, index))
        self._unanswered.update(asked)
        futures.wait(asked.values(), PATIENCE_SECONDS)
        answers = (self._answer(index) for index in range(count))
        return [None if index in lent else found for index, found in enumerate(answers)]

    def forget(self) -> None:
        """For when the indices have shifted, so that no late answer is put down to another GPU."""
        self._unanswered.clear()
        self._busy_since.clear()

    def call(self, index: int, work: Callable[[], T], deadline: Deadline) -> T:
        """It opens a spared GPU too, until the next scan."""

        def in_session() -> T:
            with self._session.use(index, even_if_spared=True):
                return work()

        return self._lanes[index].call(in_session, deadline)

    def read(self, index: int) -> Reading:
        """Read a GPU and have its events delivered. It blocks, so it belongs in the GPU's lane."""
        try:
            with self._session.use(index) as events:
                found = reading.read(index, self._scope)
                if isinstance(found, Answered):
                    self._watch(events, found.gpu)
                return found
        except PluginError as error:
            return reading.failure(error)

    def _answer(self, index: int) -> Reading | None:
        if index not in self._unanswered:
            return None
        if not self._unanswered[index].done():
            try:
                self._lanes[index].check_alive()
            except PluginError as error:
                return reading.failure(error)
            return None
        found = self._unanswered.pop(index).result()
        if not (isinstance(found, Failed) and found.passing):
            self._busy_since.pop(index, None)
            return found
        # Busy is no fault until it has lasted as long as a hang.
        since = self._busy_since.setdefault(index, time.monotonic())
        return found if time.monotonic() - since > lane.HANG_SECONDS else None

    def _watch(self, events: nvml.EventSet[Gpu], gpu: Gpu) -> None:
        if time.monotonic() < self._unwatched.get(gpu.uuid, 0):
            return
        try:
            events.watch(gpu.index, gpu)
            self._unwatched.pop(gpu.uuid, None)
        except nvml.NvmlError as error:
            if not (is_repeat := gpu.uuid in self._unwatched):
                log.warning("a GPU's XIDs cannot be watched", device=gpu.name, error=error)
            # NVML calls the whole set undefined after this error, so the others need a new one.
            spoils = error.code == "UNKNOWN"
            pause = REWATCH_SECONDS if spoils and is_repeat else 0
            self._unwatched[gpu.uuid] = time.monotonic() + pause
            if spoils:
                self._session.is_outdated = True
