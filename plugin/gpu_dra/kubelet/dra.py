"""NodePrepareResources and NodeUnprepareResources. Each claim gets a result of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

import grpc

from gpu_dra import errors, log
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.deadline import Deadline
from gpu_dra.kubelet import sockets
from gpu_dra.kubelet.wire import dra_pb2 as wire
from gpu_dra.kubelet.wire import dra_pb2_grpc as service

T = TypeVar("T")

_KUBELET_SECONDS = 45.0
# Threads start on demand. With more than a node has pods, calls that wait starve no other.
_WORKERS = 2048


def serve(
    paths: sockets.Sockets, lifecycle: Lifecycle, pool_name: str
) -> contextlib.AbstractContextManager[None]:
    add = functools.partial(service.add_DRAPluginServicer_to_server, _Dra(lifecycle, pool_name))
    return sockets.serve(paths.dra, add, _WORKERS)


class _Dra(service.DRAPluginServicer):
    def __init__(self, lifecycle: Lifecycle, pool_name: str) -> None:
        self._lifecycle = lifecycle
        self._pool_name = pool_name

    def NodePrepareResources(
        self, request: wire.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> wire.NodePrepareResourcesResponse:
        results = _each(request.claims, self._prepare, context)
        return wire.NodePrepareResourcesResponse(claims=results)

    def NodeUnprepareResources(
        self, request: wire.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> wire.NodeUnprepareResourcesResponse:
        results = _each(request.claims, self._unprepare, context)
        return wire.NodeUnprepareResourcesResponse(claims=results)

    def _prepare(self, claim: ClaimRef, deadline: Deadline) -> wire.NodePrepareResourceResponse:
        try:
            grants = self._lifecycle.prepare(claim, deadline)
        except Exception as error:  # noqa: BLE001 - not even a bug may fail the other claims.
            return wire.NodePrepareResourceResponse(error=_report("prepare", claim, error))
        log.info("prepared", **claim.log_fields, devices=",".join(g.device for g in grants))
        devices = [
            wire.Device(
                request_names=[grant.request],
                pool_name=self._pool_name,
                device_name=grant.device,
                cdi_device_ids=grant.cdi_ids,
            )
            for grant in grants
        ]
        return wire.NodePrepareResourceResponse(devices=devices)

    def _unprepare(self, claim: ClaimRef, deadline: Deadline) -> wire.NodeUnprepareResourceResponse:
        try:
            self._lifecycle.unprepare(claim, deadline)
        except Exception as error:  # noqa: BLE001 - not even a bug may fail the other claims.
            return wire.NodeUnprepareResourceResponse(error=_report("unprepare", claim, error))
        log.info("unprepared", **claim.log_fields)
        return wire.NodeUnprepareResourceResponse()


def _each(
    requested: Iterable[wire.Claim],
    work: Callable[[ClaimRef, Deadline], T],
    context: grpc.ServicerContext,
) -> dict[str, T]:
    """Side by side, so that a slow claim does not use up the time of the others."""
    seconds = min(context.time_remaining(), _KUBELET_SECONDS)
    # A little early, so that the cause reaches the pod's events in place of a bare timeout.
    deadline = Deadline.after(seconds - min(1.0, seconds / 5), context.is_active)
    claims = {claim.uid: ClaimRef(claim.uid, claim.namespace, claim.name) for claim in requested}
    if len(claims) <= 1:
        return {uid: work(claim, deadline) for uid, claim in claims.items()}
    with futures.ThreadPoolExecutor(_WORKERS) as pool:
        results = {uid: pool.submit(work, claim, deadline) for uid, claim in claims.items()}
    return {uid: result.result() for uid, result in results.items()}


def _report(operation: str, claim: ClaimRef, error: Exception) -> str:
    cause = errors.explain(error)
    trace = None if isinstance(error, errors.EXPECTED) else error
    log.error(f"cannot {operation}", trace, **claim.log_fields, error=cause)
    return f"cannot {operation} claim {claim}: {cause}"
