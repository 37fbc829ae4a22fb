"""Wakes a waiter when a mock node's state is replaced, so that waiting costs no CPU."""

import contextlib
import ctypes
import os
import select
import weakref
from pathlib import Path

_IN_MOVED_TO = 0x80


class Doorbell:
    def __init__(self, folder: Path) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._file = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "inotify")
        weakref.finalize(self, os.close, self._file)
        libc.inotify_add_watch(self._file, bytes(folder), _IN_MOVED_TO)
        self._poll = select.poll()
        self._poll.register(self._file, select.POLLIN)

    def wait(self, seconds: float) -> None:
        """Returns at once if the state has changed since the last wait."""
        if self._poll.poll(seconds * 1000):
            with contextlib.suppress(BlockingIOError):
                os.read(self._file, 65536)
