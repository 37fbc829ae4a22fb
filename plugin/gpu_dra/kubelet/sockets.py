"""Where the plugin listens, beside any other instance of itself."""

import contextlib
import dataclasses
import functools
import os
import threading
import urllib.parse
from pathlib import Path
from typing import NamedTuple, Self

from gpu_cdi import atomic
from gpu_dra import DRIVER_NAME, errors, listeners, locks, log
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.locks import Locks

_MAX_PATH_BYTES = 107
_RUNNING = "running"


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

    def check_lengths(self) -> None:
        for path in (self.registration, self.dra):
            if len(os.fsencode(path)) > _MAX_PATH_BYTES:
                raise PluginError(
                    f"the socket path {path} is longer than {_MAX_PATH_BYTES} bytes; "
                    "use shorter kubelet folders"
                )

    def reserve(self, held: Locks) -> None:
        """The lock also tells other instances that the socket is not a rival's."""
        held.share(_RUNNING)
        if not held.seize(_serving(self.dra)):
            raise PluginError(
                f"another plugin is serving {self.dra}; stop it, or give each its own POD_UID"
            )

    def rival(self) -> Path | None:
        """The socket of a plugin that has our driver's name but not our locks: the Go plugin."""
        for path in _dra_sockets(self.dra.parent):
            if path != self.dra:
                if _is_foreign(path):
                    return path
            elif path.name == "dra.sock" and listeners.process(path) not in (None, os.getpid()):
                return path
        return None

    def has_successor(self) -> bool:
        """Whether the kubelet has another instance to send its calls to."""
        others = set(_dra_sockets(self.dra.parent)) - {self.dra}
        return any(locks.is_held(self.dra.parent, _registered(path)) for path in others)

    def exist(self) -> bool:
        return self.registration.is_socket() and self.dra.is_socket()

    def remove_dead_ones(self, held: Locks) -> None:
        """A killed instance leaves its sockets, and the kubelet keeps dialling them."""
        others = {
            *self.registration.parent.glob(f"{DRIVER_NAME}-*reg.sock"),
            *_dra_sockets(self.dra.parent),
        } - {self.registration, self.dra}
        try:
            for path in others:
                with exclusively(held):
                    if path.is_socket() and not listeners.is_live(path):
                        path.unlink(missing_ok=True)
                        log.info("removed a dead socket", socket=path)
        except errors.EXPECTED as error:
            log.warning("cannot remove a dead socket", error=errors.explain(error))


def exclusively(held: Locks) -> contextlib.AbstractContextManager[None]:
    """A socket looks dead until it listens, so making one and removing one take turns."""
    return held.hold(["the sockets"], Deadline.after(5))


def address(path: Path) -> str:
    return f"unix:{urllib.parse.quote(str(path))}"


class Registered(threading.Event):
    """Set while the kubelet accepts this instance. Other processes see it by a lock."""

    def __init__(self, sockets: Sockets, held: Locks) -> None:
        super().__init__()
        self._name, self._locks = _registered(sockets.dra), held
        self.is_refused = False
        """The kubelet may not ask again until the socket is made anew."""

    def set(self) -> None:
        self.is_refused = False
        self._locks.seize(self._name)
        super().set()

    def clear(self) -> None:
        self.is_refused = True
        self._locks.give_up(self._name)
        super().clear()


class Presence(NamedTuple):
    """The plugins on a node, as another process sees them."""

    is_running: bool
    is_serving: bool
    is_registered: bool
    rival: Path | None

    @classmethod
    def in_folder(cls, plugin_folder: Path) -> Self:
        paths = _dra_sockets(plugin_folder)
        rivals = [path for path in paths if _is_foreign(path)]
        ours = [path for path in paths if path not in rivals and listeners.is_live(path)]
        is_registered = any(locks.is_held(plugin_folder, _registered(path)) for path in ours)
        is_running = locks.is_held(plugin_folder, _RUNNING)
        return cls(is_running, bool(ours), is_registered, next(iter(rivals), None))


def _dra_sockets(plugin_folder: Path) -> list[Path]:
    names = atomic.names(plugin_folder)
    return [plugin_folder / n for n in names if n.startswith("dra") and n.endswith(".sock")]


def _is_foreign(path: Path) -> bool:
    # Before and after, as an instance of ours may end or start in between.
    is_ours = functools.partial(locks.is_held, path.parent, _serving(path))
    return not is_ours() and listeners.is_live(path) and not is_ours()


def _serving(path: Path) -> str:
    return f"serving {path.name}"


def _registered(path: Path) -> str:
    return f"registered {path.name}"
