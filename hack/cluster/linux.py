"""System calls that Python 3.11 does not wrap.

unshare(1) and nsenter(1) would put a process in between that forwards no signals, and whose end
does not prove that the namespace is empty.
"""

import ctypes
import os
import signal

MOUNT = 0x00020000
CGROUP = 0x02000000
UTS = 0x04000000
IPC = 0x08000000
PID = 0x20000000
NET = 0x40000000

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def setns(pidfd: int, namespaces: int) -> None:
    _call("setns", pidfd, namespaces)


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


def _call(name: str, *arguments: int) -> None:
    if getattr(_libc, name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
