"""One result of an allocation, with the device, the config and the share that it means."""

import dataclasses
from collections.abc import Mapping

from gpu_dra import quantity
from gpu_dra.claims import precedence
from gpu_dra.claims.claim import UID, Allocation, Result
from gpu_dra.claims.record import Record
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.shares import Shares
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.vfio import function
from gpu_dra.errors import PluginError


@dataclasses.dataclass(frozen=True)
class Use:
    result: Result
    device: Allocatable
    entry: precedence.Entry | None
    """Admin access has none: it changes nothing."""
    amounts: Mapping[str, int]
    """What a share takes of the capacity."""
    capacity: Mapping[str, int]

    @property
    def is_part(self) -> bool:
        return bool(self.device.partition or self.result.share_id)


def of(
    allocation: Allocation, snapshot: Snapshot, shares: Shares | None, earlier: Record | None
) -> list[Use]:
    kept = {p.device: p.share.capacity for p in earlier.parts if p.share} if earlier else {}
    entries, uses = precedence.decode_all(allocation), []
    for result in (r for r in allocation.results if not function.is_named(r.device)):
        device = snapshot.device(result.device)
        entry = None if result.admin_access else precedence.winner(entries, result)
        capacity = shares.capacity(device.capacity) if shares else device.capacity
        uses.append(Use(result, device, entry, amounts(result), kept.get(device.name, capacity)))
    return uses


def amounts(result: Result) -> dict[str, int]:
    if result.share_id is None:
        return {}
    if not UID.fullmatch(result.share_id):
        raise PluginError(f"{result.share_id!r} is not a share ID that Kubernetes makes")
    found = {}
    for name, text in (result.consumed_capacity or {}).items():
        if (amount := quantity.parse(text)) is None or amount < 0:
            raise PluginError(f"its share of {result.device} has {text!r} of {name!r}")
        if amount:
            found[name] = amount
    return found
