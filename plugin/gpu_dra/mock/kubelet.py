"""A stand-in for the kubelet: it finds a plugin by its handshake and calls it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import grpc

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.kubelet import sockets
from gpu_dra.kubelet.wire import (
    dra_pb2,
    dra_pb2_grpc,
    health_pb2,
    registration_pb2,
    registration_pb2_grpc,
)

CALL_SECONDS = 45.0


def dial(path: Path, seconds: float = 10) -> grpc.Channel:
    options = [
        # Python's default is the escaped path, which Go servers may refuse.
        ("grpc.default_authority", "localhost"),
        # A connection of its own, as a shared one would bring its back-off from a dead plugin.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]
    channel = grpc.insecure_channel(sockets.address(path), options)
    grpc.channel_ready_future(channel).result(seconds)
    return channel


def handshake(registration_socket: Path) -> registration_pb2.PluginInfo:
    with dial(registration_socket) as channel:
        stub = registration_pb2_grpc.RegistrationStub(channel)
        info: registration_pb2.PluginInfo = stub.GetInfo(registration_pb2.InfoRequest(), timeout=1)
        status = registration_pb2.RegistrationStatus(plugin_registered=True)
        stub.NotifyRegistrationStatus(status, timeout=5)
        return info


class Kubelet:
    def __init__(self, dra_socket: Path) -> None:
        self.channel = dial(dra_socket)
        self.stub = dra_pb2_grpc.DRAPluginStub(self.channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()

    def prepare(
        self, *claims: ClaimRef, seconds: float = CALL_SECONDS
    ) -> Mapping[str, dra_pb2.NodePrepareResourceResponse]:
        request = dra_pb2.NodePrepareResourcesRequest(claims=map(on_wire, claims))
        return dict(self.stub.NodePrepareResources(request, timeout=seconds).claims)

    def unprepare(
        self, *claims: ClaimRef, seconds: float = CALL_SECONDS
    ) -> Mapping[str, dra_pb2.NodeUnprepareResourceResponse]:
        request = dra_pb2.NodeUnprepareResourcesRequest(claims=map(on_wire, claims))
        return dict(self.stub.NodeUnprepareResources(request, timeout=seconds).claims)

    def watch_health(self, version: str = "v1alpha1", seconds: float = CALL_SECONDS) -> Any:
        """An iterator over the plugin's reports, which also has `cancel()`."""
        return self.channel.unary_stream(
            f"/{version}.DRAResourceHealth/NodeWatchResources",
            health_pb2.NodeWatchResourcesRequest.SerializeToString,
            health_pb2.NodeWatchResourcesResponse.FromString,
        )(health_pb2.NodeWatchResourcesRequest(), timeout=seconds)


def on_wire(claim: ClaimRef) -> dra_pb2.Claim:
    return dra_pb2.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid)
