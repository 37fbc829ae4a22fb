"""The two gRPC servers that the kubelet calls, from their start to their end."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

import grpc

from gpu_dra import log
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.errors import PluginError
from gpu_dra.kubelet import dra, health, registration, sockets

# Threads start on demand. With more than a node has pods, calls that wait starve no other.
_DRA_WORKERS = 2048
# Calls in progress get this long to finish when the plugin stops.
_GRACE_SECONDS = 3.0


@contextlib.contextmanager
def serve(
    paths: sockets.Sockets, lifecycle: Lifecycle, registered: threading.Event, meter: dra.Meter
) -> Iterator[Callable[[], None]]:
    """Gives what to call before the plugin stops."""
    node, stopping = lifecycle.node, threading.Event()
    calls = _server("dra", _DRA_WORKERS)
    dra.add_to(calls, lifecycle, node.name, meter)
    health.add_to(calls, node.inventory, node.name, stopping)
    # A server of its own, so that no queue of prepares can cost the kubelet's 1 s.
    handshakes = _server("registration", 2)
    registration.add_to(handshakes, paths.dra, registered)

    def end_streams() -> None:
        stopping.set()
        node.inventory.wake_listeners()

    def finish_calls() -> None:
        """The kubelet cancels them once the registration socket goes, which costs pods a minute."""
        if paths.has_successor():
            log.info("finishing the calls in progress")
            end_streams()
            calls.stop(dra.CALL_SECONDS).wait()

    with contextlib.ExitStack() as running:
        with sockets.exclusively(lifecycle.locks):
            # The kubelet dials the DRA socket as soon as it sees the other.
            _start(calls, paths.dra, running)
            running.callback(end_streams)
            _start(handshakes, paths.registration, running)
        yield finish_calls


def _server(name: str, workers: int) -> grpc.Server:
    # The kubelet pings for flow control, which must not count as abuse.
    options = [("grpc.http2.max_ping_strikes", 0)]
    return grpc.server(futures.ThreadPoolExecutor(workers, name), options=options)


def _start(server: grpc.Server, path: Path, running: contextlib.ExitStack) -> None:
    """gRPC replaces a dead socket at the start, and removes its own at the end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        server.add_insecure_port(sockets.address(path))
    except RuntimeError as error:
        raise PluginError(
            f"cannot listen on {path}; check that the plugin may create a socket there"
        ) from error
    server.start()
    running.callback(lambda: server.stop(_GRACE_SECONDS).wait())
