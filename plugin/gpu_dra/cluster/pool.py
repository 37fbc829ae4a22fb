"""The ResourceSlices that make up this node's pool, as values."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from gpu_dra import DRIVER_NAME
from gpu_dra.cluster import api
from gpu_dra.devices.offer import CounterSet, Device, Offer

T = TypeVar("T")

PATH = f"{api.RESOURCE_API}/resourceslices"
_MAX_DEVICES = 128
_MAX_DEVICES_WITH_TAINTS_OR_COUNTERS = 64
_MAX_COUNTER_SETS = 8
_MAX_COUNTERS = 32
_MAX_NAME = 253


class _Value(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class Owner(_Value, frozen=True):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(_Value, frozen=True):
    name: str = ""
    generate_name: str = ""
    uid: str = ""
    resource_version: str = ""
    owner_references: tuple[Owner, ...] = ()


class Pool(_Value, frozen=True):
    name: str
    generation: int
    resource_slice_count: int


class SliceSpec(_Value, frozen=True):
    driver: str
    node_name: str
    pool: Pool
    devices: tuple[Device, ...] | None = None
    """The API server gives null for none."""
    shared_counters: tuple[CounterSet, ...] | None = None


class Slice(_Value, frozen=True):
    metadata: Metadata
    spec: SliceSpec
    api_version: str = ""
    kind: str = ""


def selector(node_name: str) -> str:
    return f"spec.driver={DRIVER_NAME},spec.nodeName={node_name}"


def slices(
    node: Owner, offer: Offer, generation: int, *, counters_apart: bool = False
) -> list[Slice]:
    """With no devices there is one empty slice, which shows that the plugin is alive.

    Kubernetes 1.34 needs a counter set in the slice of its devices, and later ones need it apart.
    """
    contents = list(_contents(offer, counters_apart=counters_apart)) or [(None, None)]
    pool = Pool(node.name, generation, len(contents))
    return [
        Slice(
            Metadata(_name(node.name, index), owner_references=(node,)),
            SliceSpec(DRIVER_NAME, node.name, pool, *content),
            "resource.k8s.io/v1",
            "ResourceSlice",
        )
        for index, content in enumerate(contents)
    ]


def _contents(
    offer: Offer, *, counters_apart: bool
) -> Iterator[tuple[tuple[Device, ...] | None, tuple[CounterSet, ...] | None]]:
    if counters_apart:
        yield from ((None, sets) for sets in _chunks(offer.counter_sets, _MAX_COUNTER_SETS))
    # Devices that exist come first, so that a partition is made only if none is at hand.
    small = [found for found in offer.counter_sets if len(found.counters) == 1]
    large = [found for found in offer.counter_sets if len(found.counters) > 1]
    # With DRAConsumableCapacity, the 1.34 scheduler crashes if a request's count is larger than a
    # slice that it takes from. So small sets share a slice, which a few plain devices join.
    groups = [*_chunks(small, _MAX_COUNTERS), *((found,) for found in large)]
    places = {found.name: number for number, sets in enumerate(groups) for found in sets}
    members: list[list[Device]] = [[] for _ in groups]
    plain: list[Device] = []
    for device in offer.devices:
        uses = device.consumes_counters
        (members[places[uses[0].counter_set]] if uses else plain).append(device)
    if groups and not counters_apart and len(plain) <= _MAX_DEVICES // 2:
        members[0], plain = plain + members[0], []
    for sets, devices in (((), plain), *zip(groups, members, strict=True)):
        if sets and not counters_apart:
            yield from [(_roomiest_first(devices, offer.by_room), sets)] if devices else ()
        else:
            is_small = sets or any(device.taints for device in devices)
            size = _MAX_DEVICES_WITH_TAINTS_OR_COUNTERS if is_small else _MAX_DEVICES
            yield from ((_roomiest_first(c, offer.by_room), None) for c in _chunks(devices, size))


def _roomiest_first(devices: Sequence[Device], by_room: Sequence[str]) -> tuple[Device, ...]:
    """The other partitions on demand keep the order in which they pack."""
    if not by_room:
        return tuple(devices)
    rank = {name: number for number, name in enumerate(by_room)}
    best = min(devices, key=lambda device: rank.get(device.name, len(rank)))

    def place(device: Device) -> int:
        is_free = device is best or not device.consumes_counters
        return rank.get(device.name, len(rank)) if is_free else len(rank)

    return tuple(sorted(devices, key=place))


def _chunks(items: Sequence[T], size: int) -> Iterator[tuple[T, ...]]:
    return (tuple(items[at : at + size]) for at in range(0, len(items), size))


def same(stored: Sequence[Slice], wanted: Sequence[Slice]) -> bool:
    def content(pool: Sequence[Slice]) -> dict[str, object]:
        return {s.metadata.name: (s.metadata.owner_references, s.spec) for s in pool}

    return content(stored) == content(wanted)


def _name(node_name: str, index: int) -> str:
    """Fixed, so a create that is sent twice makes one slice. The scheduler goes by name order."""
    name = f"{index:05x}-{DRIVER_NAME}-{node_name}"
    if len(name) <= _MAX_NAME:
        return name
    return name[: _MAX_NAME - 16] + hashlib.sha256(node_name.encode()).hexdigest()[:16]
