"""Files that readers see whole or not at all.

The temporary name is fixed, so that the next write or removal clears what a crash left. In
return, callers keep two writers of one path apart.
"""

import contextlib
import os
from pathlib import Path

# Runtimes load every *.json and *.yaml file, dotfiles too, so the suffix must come last.
TEMPORARY_SUFFIX = ".tmp"


def names(folder: str | Path) -> list[str]:
    """Writes make their folders, so one that is missing is empty."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def holds(path: str | Path, content: bytes) -> bool:
    try:
        return read(path) == content
    except OSError:
        return False


def write(path: str | Path, content: bytes, mode: int | None = None) -> None:
    """Leave a file that is right alone: each change makes runtimes re-read every spec."""
    # In the same folder: a runtime rescans when a name is renamed away, not when one appears.
    temporary = f"{path}{TEMPORARY_SUFFIX}"
    if holds(path, content) and (mode is None or os.stat(path).st_mode & 0o777 == mode):
        _unlink(temporary)
        return
    try:
        try:
            _write_plainly(temporary, content)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _write_plainly(temporary, content)
        if mode is not None:
            os.chmod(temporary, mode)
        os.replace(temporary, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise OSError(error.errno, error.strerror, str(path)) from error


def remove(path: str | Path) -> None:
    """Return only if the file is gone."""
    _unlink(f"{path}{TEMPORARY_SUFFIX}")
    _unlink(path)


def _unlink(name: str | Path) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        # On a read-only file system, unlink fails even for a name that is not there.
        os.lstat(name)
        os.unlink(name)


def _write_plainly(name: str, content: bytes) -> None:
    with open(name, "wb") as file:
        file.write(content)
