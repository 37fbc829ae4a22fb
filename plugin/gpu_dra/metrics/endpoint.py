"""The HTTP server for scrapes."""

import http.server
import socket
import socketserver
import sys
import threading
from collections.abc import Iterable

import prometheus_client
from prometheus_client.registry import Collector

from gpu_dra import errors, log
from gpu_dra.errors import PluginError

_CLIENT_SECONDS = 10
_MAX_CLIENTS = 16


def serve(address: tuple[str, int], path: str, collectors: Iterable[Collector]) -> None:
    """Until the process ends."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = prometheus_client.CollectorRegistry()
    for collector in (*collectors, prometheus_client.PROCESS_COLLECTOR):
        registry.register(collector)

    class Handler(prometheus_client.MetricsHandler.factory(registry)):  # type: ignore[misc]
        timeout = _CLIENT_SECONDS

        def do_GET(self) -> None:
            if self.path.partition("?")[0] == path:
                super().do_GET()
            else:
                self.send_error(404)

    try:
        server = _Server(address, Handler)
    except OSError as error:
        raise PluginError(
            f"cannot listen on {address[0]}:{address[1]} ({error}); set another --http-endpoint"
        ) from error
    threading.Thread(target=server.serve_forever, args=[None], name="metrics", daemon=True).start()
    log.info("answering scrapes", port=server.server_address[1], path=path)


class _Server(socketserver.ThreadingTCPServer):
    """Any pod can reach it, so it must not be a way to use up the plugin's threads and files."""

    daemon_threads = allow_reuse_address = True

    def __init__(
        self, address: tuple[str, int], handler: type[http.server.BaseHTTPRequestHandler]
    ) -> None:
        is_dual = not address[0] and socket.has_dualstack_ipv6()
        self.address_family = socket.AF_INET6 if is_dual or ":" in address[0] else socket.AF_INET
        self._room = threading.Semaphore(_MAX_CLIENTS)
        super().__init__(address, handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def verify_request(self, *_: object) -> bool:
        return self._room.acquire()

    def shutdown_request(self, request: socket.socket) -> None:  # type: ignore[override]
        super().shutdown_request(request)
        self._room.release()

    def handle_error(self, *_: object) -> None:
        if (error := sys.exception()) and not isinstance(error, ConnectionError):
            log.error("cannot answer a scrape", error=errors.explain(error))
