"""What the features are asked about a claim, and what they answer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from gpu_cdi.spec import NO_EDITS, Edits
from gpu_dra import quantity
from gpu_dra.claims import config, precedence
from gpu_dra.claims.claim import UID, Allocation, ClaimRef, Result
from gpu_dra.claims.part import Part, Want
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import Site, Step
from gpu_dra.devices.target import Target
from gpu_dra.devices.vfio import function
from gpu_dra.devices.vfio.nodes import VfioTarget
from gpu_dra.errors import PluginError


class Use(NamedTuple):
    """A result on a GPU or a partition, with the config and the share that it means."""

    result: Result
    device: Allocatable
    entry: precedence.Entry | None
    """Admin access has none: it changes nothing."""
    amounts: Mapping[str, int]
    """What a share takes of the capacity."""
    capacity: Mapping[str, int]

    @property
    def sharing(self) -> config.MigSharing | None:
        return config.sharing_of(self.entry.config) if self.entry else None


@dataclasses.dataclass(frozen=True)
class Demand:
    claim: ClaimRef
    allocation: Allocation
    snapshot: Snapshot
    site: Site
    earlier: Sequence[Part]
    """What the claim holds already, if this prepare is a repeat."""
    uses: Sequence[Use]

    @classmethod
    def of(
        cls,
        claim: ClaimRef,
        allocation: Allocation,
        snapshot: Snapshot,
        site: Site,
        earlier: Sequence[Part] = (),
    ) -> Self:
        kept = {part.device: part.share.capacity for part in earlier if part.share}
        entries, uses = precedence.decode_all(allocation), []
        for result in (r for r in allocation.results if not function.is_named(r.device)):
            device = snapshot.device(result.device)
            entry = None if result.admin_access else precedence.winner(entries, result)
            capacity = site.shares.capacity(device.capacity) if site.shares else device.capacity
            uses.append(
                Use(result, device, entry, amounts(result), kept.get(device.name, capacity))
            )
        return cls(claim, allocation, snapshot, site, earlier, uses)

    @property
    def owned(self) -> list[Use]:
        return [use for use in self.uses if not use.result.admin_access]


class Given(NamedTuple):
    """The device that a result means."""

    target: Target | VfioTarget
    uuid: str
    """That by which it is held."""
    healthy: Sequence[Allocatable] = ()
    wants: Sequence[Want] = ()


class Need(NamedTuple):
    """What one feature adds for one result. Exactly one feature gives each result its device."""

    result: Result
    steps: Sequence[Step] = ()
    given: Given | None = None
    edits: Edits = NO_EDITS
    """For its containers. These win over the driver's."""
    additions: Edits = NO_EDITS
    """These need not."""
    terms: str = ""
    """How it sets the device up, on which all shares of the device must agree."""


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
