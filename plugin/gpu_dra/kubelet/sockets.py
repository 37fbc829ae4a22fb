"""Where the plugin listens, and a gRPC server on one such socket."""

import contextlib
import dataclasses
import os
import socket
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Self

import grpc

from gpu_dra import DRIVER_NAME
from gpu_dra.errors import PluginError

_MAX_PATH_BYTES = 107
# Calls in progress get this long to finish when the plugin stops.
_GRACE_SECONDS = 3.0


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
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                if probe.connect_ex(str(path)) == 0:
                    raise PluginError(
                        f"another plugin is serving {path}; stop it, or give each its own POD_UID"
                    )


def address(path: Path) -> str:
    return f"unix:{urllib.parse.quote(str(path))}"


@contextlib.contextmanager
def serve(path: Path, add_services: Callable[[grpc.Server], None], workers: int) -> Iterator[None]:
    """gRPC replaces a dead socket at the start, and removes its own at the end."""
    server = grpc.server(
        futures.ThreadPoolExecutor(workers, thread_name_prefix=path.stem),
        # The kubelet pings for flow control, which must not count as abuse.
        options=[("grpc.http2.max_ping_strikes", 0)],
    )
    add_services(server)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        server.add_insecure_port(address(path))
    except RuntimeError as error:
        raise PluginError(
            f"cannot listen on {path}; check that the plugin may create a socket there"
        ) from error
    server.start()
    try:
        yield
    finally:
        server.stop(_GRACE_SECONDS).wait()
