"""Which GPUs some process has open. Each opener holds a shared lock, which ends with it."""

import fcntl
import os
import threading
import weakref
from pathlib import Path


class Opened:
    """The GPUs of one NVML session."""

    def __init__(self, node_folder: Path) -> None:
        self._folder = node_folder
        self._guard = threading.Lock()
        self._files: dict[str, int] = {}
        self.close = weakref.finalize(self, _close_all, self._files)

    def add(self, uuid: str) -> None:
        with self._guard:
            if uuid not in self._files:
                self._files[uuid] = os.open(marker(self._folder, uuid), os.O_RDONLY)
                fcntl.flock(self._files[uuid], fcntl.LOCK_SH)


def marker(node_folder: Path, uuid: str) -> Path:
    return node_folder / "open" / uuid


def is_open(node_folder: Path, uuid: str) -> bool:
    with marker(node_folder, uuid).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _close_all(files: dict[str, int]) -> None:
    while files:
        os.close(files.popitem()[1])
