"""What passthrough asks of the kernel beyond reading files. A mock node has its own."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Protocol

from gpu_cdi import atomic
from gpu_dra import programs

_SYSTEM_PATH = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}


class Kernel(Protocol):
    def write(self, file: Path, text: str) -> None:
        """To sysfs. It returns when the drivers are done, which may be never."""

    def load_module(self, name: str, seconds: float) -> None: ...

    def users(self, node_path: str) -> list[str]:
        """The processes that have a device node open, such as `/dev/nvidia3`."""


@dataclasses.dataclass(frozen=True)
class Linux:
    host_root: Path

    def write(self, file: Path, text: str) -> None:
        with open(os.open(file, os.O_WRONLY), "wb", buffering=0) as opened:
            opened.write(text.encode())

    def load_module(self, name: str, seconds: float) -> None:
        programs.run(["chroot", self.host_root, "modprobe", "--", name], _SYSTEM_PATH, seconds)

    def users(self, node_path: str) -> list[str]:
        """By name, since each container has nodes of its own, and a stat could hang on NFS."""
        found = []
        for pid in filter(str.isdigit, atomic.names(self.host_root / "proc")):
            folder = f"{self.host_root}/proc/{pid}"
            with contextlib.suppress(OSError):  # It has ended meanwhile.
                if any(_target(f"{folder}/fd/{n}").endswith(node_path) for n in _files(folder)):
                    name = atomic.read(f"{folder}/comm").decode(errors="replace").strip()
                    found.append(f"{name} ({pid})")
        return found


def _files(process_folder: str) -> list[str]:
    return os.listdir(f"{process_folder}/fd")


def _target(link: str) -> str:
    try:
        return os.readlink(link).removesuffix(" (deleted)")
    except OSError:
        return ""
