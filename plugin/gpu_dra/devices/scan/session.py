"""The plugin's NVML session, which it opens anew whenever the old one stands in the way.

A session keeps each GPU that it has touched open, and an open GPU cannot be reset. It also knows
only the driver and the GPUs that were there at its start.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from gpu_cdi import libraries, marks
from gpu_cdi.roots import Roots
from gpu_dra import nvml
from gpu_dra.devices import pci
from gpu_dra.devices.gpu import Gpu
from gpu_dra.errors import PassingError, PluginError

_EVENT_SECONDS = 1.0
# The session cannot close during a wait, and each change of drivers needs that.
_BRISK_EVENT_SECONDS = 0.2
# Longer than one wait for an event. A call that has run this long is not worth waiting for.
_DRAIN_SECONDS = 1.5
# After this long, a call that hangs has cost more than a restart of the plugin will.
STUCK_SECONDS = 300.0


class RenewingError(PassingError):
    """The session is being replaced, and the call was not made."""


class Stuck(Exception):
    """Only the end of the process can free the GPUs."""


class Session:
    """One thread opens and closes it. `_state` guards what `use` needs, never across a call."""

    def __init__(self, roots: Roots, load_library: Callable[[str], object], *, brisk: bool) -> None:
        self._roots = roots
        self._event_seconds = min(_EVENT_SECONDS, _BRISK_EVENT_SECONDS) if brisk else _EVENT_SECONDS
        self._load_library = load_library
        self._state = threading.Condition()
        self._events: nvml.EventSet[Gpu] | None = None
        """None while the session is closed."""
        self._is_closing = False
        self._calls: dict[object, float] = {}
        self._spared = frozenset[int]()
        self._untouched = frozenset[int]()
        """The indices that were spared all through this session, and so are not open."""
        self._changing_since: float | None = None
        self._opened_for: tuple[list[str], marks.Mark] | None = None
        self.is_outdated = False
        """Others set it, such as when a GPU has left the driver and come back."""
        self._facts: tuple[nvml.Versions, int]
        self._library: tuple[str, marks.Mark] = ("", None)

    def ensure(
        self, spared: frozenset[int], on_event: Callable[[nvml.Event[Gpu]], None]
    ) -> tuple[nvml.Versions, int]:
        """Have a session that spares these indices. Gives its driver and GPU count."""
        with self._state:
            self._spared = spared
            self._untouched &= spared
            is_stale = spared != self._untouched
        with self._changing():
            if self._events is None or (is_stale and self.close(on_event)):
                self._open()
        return self._facts

    def numbering(self, on_event: Callable[[nvml.Event[Gpu]], None]) -> list[str]:
        """The GPUs' addresses by index, after an outdated session has been closed if it can be."""
        if self._events and (self.is_outdated or self._opened_for != self._world()):
            with self._changing():
                self.close(on_event)
        self.is_outdated = self.is_outdated and self._events is not None
        return self.numbered_as

    @property
    def numbered_as(self) -> list[str]:
        return (self._opened_for if self._events and self._opened_for else self._world())[0]

    def driver_changed(self) -> bool:
        path, mark = self._library
        return marks.of(path) != mark

    def is_spared(self, index: int) -> bool:
        with self._state:
            return index in self._spared

    @contextlib.contextmanager
    def use(
        self, index: int | None = None, *, even_if_spared: bool = False
    ) -> Iterator[nvml.EventSet[Gpu]]:
        """Keeps the session open for the calls in the block."""
        call = object()
        with self._state:
            if self._events is None or (index in self._spared and not even_if_spared):
                raise RenewingError("NVML is being opened anew")
            self._untouched -= {index}
            events, self._calls[call] = self._events, time.monotonic()
        try:
            yield events
        finally:
            with self._state:
                del self._calls[call]
                if self._is_closing:
                    self._state.notify_all()

    def next_event(self) -> nvml.Event[Gpu] | None:
        with self._state:
            if not self._state.wait_for(self._is_steady, _EVENT_SECONDS):
                return None
        with self.use() as events:
            return events.wait(self._event_seconds)

    def close(self, on_event: Callable[[nvml.Event[Gpu]], None]) -> bool:
        """False while a call is in progress, under which NVML must not be shut down."""
        with self._state:
            now = time.monotonic()
            longest = _check_stuck(now - min(self._calls.values(), default=now))
            self._is_closing = True
            is_idle = longest < _DRAIN_SECONDS and self._state.wait_for(
                lambda: not self._calls, _DRAIN_SECONDS
            )
            events = self._events
            self._events, self._is_closing = None if is_idle else events, False
            self._state.notify_all()
        if is_idle and events:
            with contextlib.suppress(PluginError):
                for event in iter(lambda: events.wait(0), None):
                    on_event(event)
            for finish in (events.free, nvml.shutdown):
                with contextlib.suppress(PluginError):
                    finish()
        return is_idle

    def stalled_seconds(self) -> float:
        """How long the session has been closing or opening, in which time no GPU can be asked."""
        since = self._changing_since
        return 0 if since is None else _check_stuck(time.monotonic() - since)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._changing_since = time.monotonic()
        try:
            yield
        finally:
            self._changing_since = None

    def _open(self) -> None:
        self._library, self.is_outdated = ("", None), False
        root = self._roots.driver
        path = str(root.here(libraries.find_nvml(root)))
        self._library = path, marks.of(path)
        self._opened_for, self._untouched = self._world(), self._spared
        nvml.use_library(self._load_library(path))
        nvml.init(attach=not self._spared)
        try:
            self._facts = nvml.versions(), nvml.gpu_count()
            if self._opened_for != self._world():
                raise PassingError("a GPU or the driver changed while NVML was opened")
        except PluginError:
            nvml.shutdown()
            raise
        events = nvml.EventSet[Gpu]()
        with self._state:
            self._events = events
            self._state.notify_all()

    def _is_steady(self) -> bool:
        return self._events is not None and not self._is_closing

    def _world(self) -> tuple[list[str], marks.Mark]:
        """The GPUs and the driver. A session is out of date once they change."""
        return pci.bound_gpus(self._roots.host), marks.of(self._library[0])


def _check_stuck(seconds: float) -> float:
    if seconds > STUCK_SECONDS:
        raise Stuck(f"an NVML call has hung for {seconds:.0f} s")
    return seconds
