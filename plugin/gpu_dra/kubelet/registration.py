"""The handshake, which the kubelet repeats after each of its restarts."""

import contextlib
import functools

import grpc

from gpu_dra import DRIVER_NAME, log
from gpu_dra.kubelet import sockets
from gpu_dra.kubelet.wire import registration_pb2 as wire
from gpu_dra.kubelet.wire import registration_pb2_grpc as service


def serve(paths: sockets.Sockets) -> contextlib.AbstractContextManager[None]:
    """A server of its own, so that no queue of prepares can cost the kubelet's 1 s."""
    add = functools.partial(service.add_RegistrationServicer_to_server, _Registration(paths))
    return sockets.serve(paths.registration, add, workers=2)


class _Registration(service.RegistrationServicer):
    def __init__(self, paths: sockets.Sockets) -> None:
        self._paths = paths

    def GetInfo(self, request: wire.InfoRequest, context: grpc.ServicerContext) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin",
            name=DRIVER_NAME,
            endpoint=str(self._paths.dra),
            supported_versions=["v1.DRAPlugin"],
        )

    def NotifyRegistrationStatus(
        self, request: wire.RegistrationStatus, context: grpc.ServicerContext
    ) -> wire.RegistrationStatusResponse:
        if request.plugin_registered:
            log.info("registered with the kubelet")
        else:
            log.error("the kubelet refused the plugin, which needs 1.34.2+", error=request.error)
        return wire.RegistrationStatusResponse()
