"""The stream that brings each device's health into its pod's status."""

import threading
import time
from collections.abc import Iterator

import grpc

from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot
from gpu_dra.kubelet.wire import health_pb2 as wire

VERSIONS = ("v1", "v1alpha1")
# The kubelet forgets a report after 30 s, and at once when another instance's stream ends.
REPEAT_SECONDS = 10.0


def add_to(
    server: grpc.Server, inventory: Inventory, pool_name: str, stopping: threading.Event
) -> None:
    def watch(_: bytes, context: grpc.ServicerContext) -> Iterator[wire.NodeWatchResourcesResponse]:
        woken = threading.Event()
        with inventory.notifying(woken):
            is_active = context.add_callback(woken.set)  # So that a hang-up frees the thread.
            while is_active and not stopping.is_set():
                if (snapshot := inventory.snapshot) is not UNSCANNED:
                    yield _report(snapshot, pool_name)
                woken.wait(REPEAT_SECONDS)
                woken.clear()
                is_active = context.is_active()

    handler: grpc.RpcMethodHandler[bytes, wire.NodeWatchResourcesResponse]
    handler = grpc.unary_stream_rpc_method_handler(
        watch, response_serializer=wire.NodeWatchResourcesResponse.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(
                f"{version}.DRAResourceHealth", {"NodeWatchResources": handler}
            )
            for version in VERSIONS
        ]
    )


def _report(snapshot: Snapshot, pool_name: str) -> wire.NodeWatchResourcesResponse:
    troubles: dict[str, str] = dict.fromkeys(snapshot.vanished, "it is no longer on the bus")
    for name in {*snapshot.names, *snapshot.faults}:
        troubles[name] = fault.message if (fault := snapshot.faults.get(name)) else ""
    return wire.NodeWatchResourcesResponse(
        devices=[
            wire.DeviceHealth(
                device=wire.DeviceIdentifier(pool_name=pool_name, device_name=name),
                health=wire.UNHEALTHY if trouble else wire.HEALTHY,
                last_updated_time=int(time.time()),
                message=trouble,
            )
            for name, trouble in sorted(troubles.items())
        ]
    )
