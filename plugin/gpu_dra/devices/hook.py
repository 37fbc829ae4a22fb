"""Puts the image's `nvidia-cdi-hook` where the host's runtime can run it."""

import os
from pathlib import Path

from gpu_cdi import atomic
from gpu_dra.deadline import Deadline
from gpu_dra.locks import Locks

# The Go plugin's copy has this name too, and the specs of its claims keep running it.
NAME = "nvidia-cdi-hook"


def can_run_from(path: Path) -> bool:
    """A hook on a noexec file system would keep every GPU container from starting."""
    nearest = next(place for place in (path, *path.parents) if place.exists())
    return not os.statvfs(nearest).f_flag & os.ST_NOEXEC


def install(source: Path, target: Path, locks: Locks) -> None:
    """By rename, since a container that is starting may be running the old one."""
    with locks.hold(["the hook"], Deadline.after(10)):
        atomic.write(target, source.read_bytes(), mode=0o755)
