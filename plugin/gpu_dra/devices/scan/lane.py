"""A thread of its own for each GPU's NVML calls, so that a call that hangs costs one thread."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from gpu_dra import nvml
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError

T = TypeVar("T")

# Healthy GPUs have been seen to take 10 s for one call under load.
HANG_SECONDS = 15.0


def hang_message() -> str:
    return f"NVML has not answered for over {HANG_SECONDS:g} s"


class Lane:
    def __init__(self, name: str) -> None:
        self._queue = queue.SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]]]()
        self._busy_since: float | None = None
        # Not an executor, whose threads would keep the process from exiting while one hangs.
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def check_alive(self) -> None:
        since = self._busy_since
        if since is not None and time.monotonic() - since > HANG_SECONDS:
            raise PluginError(hang_message())

    def submit(self, work: Callable[[], T]) -> futures.Future[T]:
        future = futures.Future[T]()
        self._queue.put((future, work))
        return future

    def call(self, work: Callable[[], T], deadline: Deadline) -> T:
        def answers_within(seconds: float) -> bool:
            self.check_alive()
            with contextlib.suppress(TimeoutError):
                future.exception(seconds)
            return future.done()

        self.check_alive()
        future = self.submit(work)
        try:
            deadline.wait(answers_within, "NVML")
        finally:
            future.cancel()
        return future.result()

    def _restart_timer(self) -> None:
        self._busy_since = time.monotonic()

    def _work(self) -> None:
        nvml.before_each_call.set(self._restart_timer)
        while True:
            future, work = self._queue.get()
            if future.set_running_or_notify_cancel():
                self._restart_timer()
                try:
                    future.set_result(work())
                except Exception as error:  # noqa: BLE001 - the caller gets it from the future.
                    future.set_exception(error)
                self._busy_since = None
