"""Tells whether some process listens on a unix socket. The file alone may be a dead one's."""

import contextlib
import errno
import os
import socket
import struct
from pathlib import Path

_CREDENTIALS = struct.Struct("3i")  # Process, user, group.


def process(path: Path) -> int | None:
    """The listener's id, 0 if that cannot be told from here, and None if there is none."""
    with contextlib.ExitStack() as opened:
        try:
            # By a descriptor, since the path may be too long for a socket's address.
            file = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            return None
        opened.callback(os.close, file)
        probe = opened.enter_context(socket.socket(socket.AF_UNIX))
        probe.setblocking(False)
        if outcome := probe.connect_ex(f"/proc/self/fd/{file}"):
            if outcome == errno.EACCES:
                raise PermissionError(outcome, os.strerror(outcome), str(path))
            # Its queue is full, or it is another type of socket.
            return 0 if outcome in (errno.EAGAIN, errno.EPROTOTYPE) else None
        peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(peer)[0])


def is_live(path: Path) -> bool:
    return process(path) is not None
