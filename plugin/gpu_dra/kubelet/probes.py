"""The pod's probes, as `grpc.health.v1` over TCP. They call neither NVML nor the API server."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures

import grpc
from grpc_health.v1 import health_pb2 as wire
from grpc_health.v1 import health_pb2_grpc as service

from gpu_dra import log
from gpu_dra.errors import PluginError


@contextlib.contextmanager
def serve(
    port: int, *, is_alive: Callable[[], bool], is_ready: Callable[[], bool]
) -> Iterator[None]:
    # With the port shared, another process would answer some of the probes.
    server = grpc.server(
        futures.ThreadPoolExecutor(2, "probes"), options=[("grpc.so_reuseport", 0)]
    )
    checks = {"": is_alive, "liveness": is_alive, "readiness": lambda: is_alive() and is_ready()}
    service.add_HealthServicer_to_server(_Probes(checks), server)
    try:
        bound = server.add_insecure_port(f"[::]:{port}")
    except RuntimeError as error:
        raise PluginError(
            f"cannot listen on port {port}; set --healthcheck-port to a free one"
        ) from error
    server.start()
    log.info("answering probes", port=bound)
    try:
        yield
    finally:
        server.stop(0).wait()


class _Probes(service.HealthServicer):  # type: ignore[misc]
    def __init__(self, checks: Mapping[str, Callable[[], bool]]) -> None:
        self._checks = checks

    def Check(
        self, request: wire.HealthCheckRequest, context: grpc.ServicerContext
    ) -> wire.HealthCheckResponse:
        if request.service not in self._checks:
            context.abort(grpc.StatusCode.NOT_FOUND, "the services are liveness and readiness")
        passes = self._checks[request.service]()
        return wire.HealthCheckResponse(status="SERVING" if passes else "NOT_SERVING")
