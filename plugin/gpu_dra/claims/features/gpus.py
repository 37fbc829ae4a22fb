"""Hands out GPUs and partitions, whole or in shares."""

from collections.abc import Iterator

from gpu_dra.claims.demand import Demand, Given, Need, Use
from gpu_dra.claims.part import NO_TERMS, Part, Share, Want
from gpu_dra.devices.target import Target


def needs(demand: Demand) -> Iterator[Need]:
    for use in demand.uses:
        given = Given(Target.of(use.device), use.device.gpu.uuid)
        # Admin access holds nothing, and gets at a faulty device to diagnose it.
        if not use.result.admin_access:
            given = given._replace(healthy=[use.device], wants=[_want(use)])
        yield Need(use.result, given=given)


def _want(use: Use) -> Want:
    gpu, slices, capacity = use.device.gpu, use.device.slices or range(0), dict(use.capacity)
    if use.device.is_partitionable and gpu.memory_bytes:
        capacity["memory"] = gpu.memory_bytes  # As it is published where counters are dropped.
    share = Share(dict(use.amounts), dict(use.capacity), NO_TERMS) if use.result.share_id else None
    return Want(Part(gpu.uuid, use.device.name, slices.start, len(slices), share), capacity)
