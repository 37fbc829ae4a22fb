"""Settings of the process that make the daemon start sooner and stay smaller."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator

_M_ARENA_MAX = -8


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Surrounds the import of the daemon."""
    # The plugin's children only exec, and gRPC's fork handlers have deadlocked on such.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    # glibc keeps up to eight heaps for each core, and Python's threads take turns anyway.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # The HTTP library loads these if they are installed, but needs them only for other modes.
    sys.modules.update(dict.fromkeys(("anyio", "h2")))  # type: ignore[arg-type]
    gc.disable()  # Imports make little garbage, and no later collection need look at them.
    yield
    gc.freeze()
    gc.enable()
