"""Named locks that hold across threads and processes: two plugins overlap in an upgrade.

Between processes, a name is one byte of one empty file. No file is left behind for a claim, and
the kernel frees the locks of a process that dies.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError

_FLOCK = struct.Struct("hhqqi0q")  # Type, whence, start, length, PID, padding.
_POLL_SECONDS = 0.005


class LockError(PluginError):
    pass


def is_held(plugin_folder: Path, name: str) -> bool:
    """By any process. It only reads."""
    with contextlib.suppress(FileNotFoundError), (plugin_folder / "locks").open("rb") as file:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _offset(name), 1, 0)
        state: int = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, question))[0]
        return state != fcntl.F_UNLCK
    return False


class Locks:
    """Callers take a claim first, then its GPUs, then the driver's spec. Others are held alone."""

    def __init__(self, plugin_folder: Path) -> None:
        self._file = os.open(plugin_folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._file)
        self._table_guard = threading.Lock()
        # An entry lives as long as some thread holds or awaits it.
        self._table = weakref.WeakValueDictionary[str, threading.Lock]()

    @contextlib.contextmanager
    def hold(self, names: Iterable[str], deadline: Deadline) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for name in sorted(set(names)):
                try:
                    self._take(name, deadline, held)
                except PluginError as error:
                    raise LockError(str(error)) from error
            yield

    def seize(self, name: str) -> bool:
        """Take the lock for the rest of this object's life, unless another process has it."""
        try:
            self._set_byte(_offset(name), fcntl.F_WRLCK)
        except BlockingIOError:
            return False
        return True

    def share(self, name: str) -> None:
        """Like `seize`, but beside any number of other processes."""
        self._set_byte(_offset(name), fcntl.F_RDLCK)

    def give_up(self, name: str) -> None:
        self._set_byte(_offset(name), fcntl.F_UNLCK)

    def _take(self, name: str, deadline: Deadline, held: contextlib.ExitStack) -> None:
        with self._table_guard:
            lock = self._table.setdefault(name, threading.Lock())
        deadline.wait(lambda seconds: lock.acquire(timeout=seconds), f"other work on {name}")
        held.callback(lock.release)
        deadline.wait(lambda _: self._poll(name), f"another plugin's work on {name}")
        held.callback(self.give_up, name)

    def _poll(self, name: str) -> bool:
        # The blocking form of the call cannot time out.
        if not (is_taken := self.seize(name)):
            time.sleep(_POLL_SECONDS)
        return is_taken

    def _set_byte(self, offset: int, state: int) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(state, os.SEEK_SET, offset, 1, 0))


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
