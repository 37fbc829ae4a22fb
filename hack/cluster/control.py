"""The socket on which the supervisor takes orders: one line in, one line of JSON out."""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import NoReturn

from hack.cluster import errors, layout


def listen(state: layout.State) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(state.control_socket))
    server.listen()
    return server


def serve(server: socket.socket, obey: Callable[[str, str], None]) -> NoReturn:
    while True:
        connection, _ = server.accept()
        # A client that gave up must not take the cluster with it.
        with contextlib.suppress(ConnectionError), connection, connection.makefile() as lines:
            if order := lines.readline().split():
                failure = None
                try:
                    obey(*order)
                except errors.ClusterError as error:
                    failure = str(error)
                connection.sendall(json.dumps({"error": failure}).encode() + b"\n")


def send(state: layout.State, action: str, name: str) -> None:
    """Return once the supervisor has carried the order out."""
    with _connect(state) as connection, connection.makefile() as lines:
        connection.sendall(f"{action} {name}\n".encode())
        reply = lines.readline()
    if not reply:
        raise errors.ClusterError(f"the cluster went down during `{action} {name}`")
    if failure := json.loads(reply)["error"]:
        raise errors.ClusterError(failure)


def supervisor_pidfd(state: layout.State) -> int:
    """Ask the kernel who listens. Unlike a PID file, the answer is right in any namespace."""
    with _connect(state) as connection:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return os.pidfd_open(struct.unpack("3i", peer)[0])


def _connect(state: layout.State) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(state.control_socket))
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        raise errors.ClusterError(
            f"no cluster is running in {state.root}: start one with `python3 -m hack.cluster up`"
        ) from None
    return connection
