"""Where the plugin listens, beside any other instance of itself."""

import contextlib
import dataclasses
import errno
import os
import socket
import urllib.parse
from pathlib import Path
from typing import Self

from gpu_dra import DRIVER_NAME, errors, log
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.locks import Locks

_MAX_PATH_BYTES = 107


@dataclasses.dataclass(frozen=True)
class Sockets:
    registration: Path
    dra: Path

    @classmethod
    def under(cls, registry: Path, plugin_folder: Path, pod_uid: str | None) -> Self:
        """With its pod's UID in the names, an instance can run beside the one it replaces."""
        suffix = f"-{pod_uid}" if pod_uid else ""
        return cls(
            registry / f"{DRIVER_NAME}{suffix}-reg.sock", plugin_folder / f"dra{suffix}.sock"
        )

    def check_free(self) -> None:
        for path in (self.registration, self.dra):
            if len(os.fsencode(path)) > _MAX_PATH_BYTES:
                raise PluginError(
                    f"the socket path {path} is longer than {_MAX_PATH_BYTES} bytes; "
                    "use shorter kubelet folders"
                )
            if _connect(path) == 0:
                raise PluginError(
                    f"another plugin is serving {path}; stop it, or give each its own POD_UID"
                )

    def exist(self) -> bool:
        return self.registration.is_socket() and self.dra.is_socket()

    def remove_dead_ones(self, locks: Locks) -> None:
        """A killed instance leaves its sockets, and the kubelet keeps dialling them."""
        others = {
            *self.registration.parent.glob(f"{DRIVER_NAME}-*reg.sock"),
            *self.dra.parent.glob("dra*.sock"),
        } - {self.registration, self.dra}
        try:
            for path in others:
                with exclusively(locks):
                    if path.is_socket() and _connect(path) == errno.ECONNREFUSED:
                        path.unlink(missing_ok=True)
                        log.info("removed a dead socket", socket=path)
        except errors.EXPECTED as error:
            log.warning("cannot remove a dead socket", error=errors.explain(error))


def exclusively(locks: Locks) -> contextlib.AbstractContextManager[None]:
    """A socket looks dead until it listens, so making one and removing one take turns."""
    return locks.hold(["the sockets"], Deadline.after(5))


def address(path: Path) -> str:
    return f"unix:{urllib.parse.quote(str(path))}"


def _connect(path: Path) -> int:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path))
