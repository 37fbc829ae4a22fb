"""The plugin's own threads. None can end or fail unnoticed."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from gpu_dra import log
from gpu_dra.deadline import Deadline

T = TypeVar("T")
R = TypeVar("R")

# A signal that another thread receives does not wake the main one, which alone runs its handler.
_SIGNAL_SECONDS = 1.0


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """So that a slow item does not use up the time of the others."""
    if len(items) <= 1:
        return [work(item) for item in items]
    with futures.ThreadPoolExecutor(len(items), threading.current_thread().name) as threads:
        return list(threads.map(work, items))


def within(work: Callable[[], R], deadline: Deadline, what: str) -> R:
    """For work that cannot be cancelled. After a timeout it goes on in a thread of its own."""
    outcome = _begin(work)
    deadline.wait(lambda seconds: bool(futures.wait([outcome], seconds).done), what)
    return outcome.result()


def _begin(work: Callable[[], R]) -> futures.Future[R]:
    """Not in an executor, whose threads would keep the process from exiting while one hangs."""
    outcome = futures.Future[R]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - the caller gets it from the future.
            outcome.set_exception(error)

    threading.Thread(target=run, name=threading.current_thread().name, daemon=True).start()
    return outcome


class Background:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        # Unlike an Event, this is safe to use in a signal handler.
        self._statuses = queue.SimpleQueue[int]()

    def repeat(self, name: str, turn: Callable[[], object], pause: float = 0) -> None:
        """Call `turn` until the plugin stops. If it raises, the plugin stops and fails."""

        def loop() -> None:
            try:
                while not self.stopping.is_set():
                    turn()
                    self.stopping.wait(pause)
            except BaseException as error:  # noqa: BLE001 - whatever it is, the thread is gone.
                log.error("a background thread died, so the plugin stops", error, thread=name)
                self.stop(1)

        threading.Thread(target=loop, name=name, daemon=True).start()

    def stop(self, status: int = 0) -> None:
        self._statuses.put(status)

    def is_stopped_within(self, seconds: float) -> bool:
        """For the thread that will call `wait`."""
        try:
            self._statuses.put(self._statuses.get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def completes(self, work: Callable[[], None]) -> bool:
        """False if the plugin is stopped while the work drags on. For the thread that will wait."""
        outcome = _begin(work)
        while not futures.wait([outcome], _SIGNAL_SECONDS).done:
            if self.is_stopped_within(0):
                return False
        outcome.result()
        return True

    def wait(self, finish: Callable[[], None] = lambda: None) -> int:
        """Block until `stop`, and give the exit status. The threads still run during `finish`."""
        status = None
        while status is None:
            with contextlib.suppress(queue.Empty):
                status = self._statuses.get(timeout=_SIGNAL_SECONDS)
        finish()
        self.stopping.set()
        return status
