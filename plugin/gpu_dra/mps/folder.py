"""What the plugin and the supervisor share of one daemon, in `<plugin folder>/mps/<id>/`.

wish.json     the plugin wants the daemon, with these settings
status.json   the supervisor has had it running, and this is its last trouble
running       locked by the daemon and its servers
pipe/, shm/   mounted into the clients, which can write there, so nothing in them is trusted
lib/, log/    links to the driver's libraries; NVIDIA's logs
"""

import contextlib
import dataclasses
import fcntl
import re
import shutil
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from gpu_cdi import atomic
from gpu_cdi.spec import Edits, Mount
from gpu_dra.mps import mounts

T = TypeVar("T")

ID = re.compile(r"[0-9a-f]{16}")
_CLIENT_PIPE = "/tmp/nvidia-mps"
_WRITABLE = ("rw", "nosuid", "nodev", "bind")


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Numbers alone, since they go down the control pipe. An older supervisor may skip none."""

    thread_percentage: int | None = None
    memory_mib: tuple[int | None, ...] = ()
    """For each device in turn."""
    multi_user: bool = False


class Wish(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    boot_id: str
    devices: tuple[str, ...]
    uuids: tuple[str, ...]
    settings: Settings


class Status(msgspec.Struct, frozen=True):
    trouble: str = ""
    until: float | None = 0
    """On the monotonic clock, which all processes of one boot share. None while it is down."""


@dataclasses.dataclass(frozen=True)
class DaemonFolder:
    path: Path

    @classmethod
    def all_in(cls, root: Path) -> list[Self]:
        """NVIDIA's Go plugin keeps folders here too, under longer names."""
        return [cls(root / name) for name in atomic.names(root) if ID.fullmatch(name)]

    @property
    def pipe(self) -> Path:
        return self.path / "pipe"

    @property
    def shm(self) -> Path:
        return self.path / "shm"

    @property
    def log(self) -> Path:
        return self.path / "log/control.log"

    @property
    def lock(self) -> Path:
        return self.path / "running"

    @property
    def client_edits(self) -> Edits:
        sources = {_CLIENT_PIPE: self.pipe, "/dev/shm": self.shm}
        return Edits(
            env=(f"CUDA_MPS_PIPE_DIRECTORY={_CLIENT_PIPE}",),
            mounts=tuple(Mount(str(source), path, _WRITABLE) for path, source in sources.items()),
        )

    def wish(self) -> Wish | None:
        return self._read("wish.json", Wish)

    def set_wish(self, wish: Wish | None) -> None:
        self._write("wish.json", wish)

    def status(self) -> Status | None:
        return self._read("status.json", Status)

    def set_status(self, status: Status) -> None:
        self._write("status.json", status)

    def is_running(self) -> bool:
        """It works from any container, which a process id does not."""
        try:
            with self.lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def remove(self) -> None:
        mounts.unmount(self.shm)
        if self.path.exists():
            shutil.rmtree(self.path)

    def _read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(atomic.read(self.path / name), type=kind)
        return None

    def _write(self, name: str, value: Wish | Status | None) -> None:
        if value is None:
            atomic.remove(self.path / name)
        else:
            atomic.write(self.path / name, msgspec.json.encode(value))
