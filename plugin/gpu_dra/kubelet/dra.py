"""NodePrepareResources and NodeUnprepareResources. Each claim gets a result of its own."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import grpc

from gpu_dra import errors, log
from gpu_dra.background import side_by_side
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.deadline import Deadline
from gpu_dra.kubelet.wire import dra_pb2 as wire
from gpu_dra.kubelet.wire import dra_pb2_grpc as service

T = TypeVar("T")

CALL_SECONDS = 45.0
Meter = Callable[[str, ClaimRef], contextlib.AbstractContextManager[object]]
"""It surrounds each claim's prepare or unprepare."""


def add_to(server: grpc.Server, lifecycle: Lifecycle, pool_name: str, meter: Meter) -> None:
    service.add_DRAPluginServicer_to_server(_Dra(lifecycle, pool_name, meter), server)


class _Dra(service.DRAPluginServicer):
    def __init__(self, lifecycle: Lifecycle, pool_name: str, meter: Meter) -> None:
        self._lifecycle = lifecycle
        self._pool_name = pool_name
        self._meter = meter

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
            with self._meter("prepare", claim):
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
                share_id=grant.share_id,
            )
            for grant in grants
        ]
        return wire.NodePrepareResourceResponse(devices=devices)

    def _unprepare(self, claim: ClaimRef, deadline: Deadline) -> wire.NodeUnprepareResourceResponse:
        try:
            with self._meter("unprepare", claim):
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
    seconds = min(context.time_remaining(), CALL_SECONDS)
    # A little early, so that the cause reaches the pod's events in place of a bare timeout.
    deadline = Deadline.after(seconds - min(1.0, seconds / 5), context.is_active)
    claims = {claim.uid: ClaimRef(claim.uid, claim.namespace, claim.name) for claim in requested}
    results = side_by_side(lambda claim: work(claim, deadline), list(claims.values()))
    return dict(zip(claims, results, strict=True))


def _report(operation: str, claim: ClaimRef, error: Exception) -> str:
    cause = errors.explain(error)
    trace = None if isinstance(error, errors.EXPECTED) else error
    log.error(f"cannot {operation}", trace, **claim.log_fields, error=cause)
    return f"cannot {operation} claim {claim}: {cause}"
