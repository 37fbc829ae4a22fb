"""The handshake, which the kubelet repeats after each of its restarts."""

import threading
from pathlib import Path

import grpc

from gpu_dra import DRIVER_NAME, log
from gpu_dra.kubelet import health
from gpu_dra.kubelet.wire import registration_pb2 as wire
from gpu_dra.kubelet.wire import registration_pb2_grpc as service


def add_to(server: grpc.Server, dra_socket: Path, registered: threading.Event) -> None:
    service.add_RegistrationServicer_to_server(_Registration(dra_socket, registered), server)


class _Registration(service.RegistrationServicer):
    def __init__(self, dra_socket: Path, registered: threading.Event) -> None:
        self._dra_socket = dra_socket
        self._registered = registered

    def GetInfo(self, request: wire.InfoRequest, context: grpc.ServicerContext) -> wire.PluginInfo:
        streams = (f"{version}.DRAResourceHealth" for version in health.VERSIONS)
        return wire.PluginInfo(
            type="DRAPlugin",
            name=DRIVER_NAME,
            endpoint=str(self._dra_socket),
            supported_versions=["v1.DRAPlugin", *streams],
        )

    def NotifyRegistrationStatus(
        self, request: wire.RegistrationStatus, context: grpc.ServicerContext
    ) -> wire.RegistrationStatusResponse:
        if request.plugin_registered:
            self._registered.set()
            log.info("registered with the kubelet")
        else:
            self._registered.clear()
            advice = "it needs Kubernetes 1.34.2 or later; the liveness probe fails until a restart"
            log.error("the kubelet refused the plugin", error=request.error, advice=advice)
        return wire.RegistrationStatusResponse()
