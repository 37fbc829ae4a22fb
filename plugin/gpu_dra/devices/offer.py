"""The devices as the scheduler sees them: capacities, counters and taints."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from gpu_dra import DRIVER_NAME, nvml, quantity
from gpu_dra.devices import allocatable, attributes, counters
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.health import Fault
from gpu_dra.devices.layout import overlap
from gpu_dra.devices.shares import Policy, Shares
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot
from gpu_dra.devices.vfio.function import Function

_MAX_ATTRIBUTES_AND_CAPACITIES = 32
# The one counter of a GPU that has only two forms: itself, and its function.
_WHOLE = {"whole": 1}


class Taint(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


Amounts = dict[str, dict[str, object]]


class CounterSet(msgspec.Struct, frozen=True):
    name: str
    counters: Amounts


class Consumption(msgspec.Struct, frozen=True, rename="camel"):
    counter_set: str
    counters: Amounts


class Device(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """An entry of a ResourceSlice's `devices`."""

    name: str
    attributes: dict[str, dict[str, object]] = {}
    capacity: Amounts = {}
    taints: tuple[Taint, ...] = ()
    consumes_counters: tuple[Consumption, ...] = ()
    allow_multiple_allocations: bool = False


class Offer(NamedTuple):
    devices: Sequence[Device]
    counter_sets: Sequence[CounterSet] = ()
    by_room: Sequence[str] = ()
    """The devices' names, with the most room for shares first, if the scheduler needs that."""


class Kept(NamedTuple):
    """The fields that the API server stores. With a gate off, it drops them and says nothing."""

    taints: bool = True
    counters: bool = True
    shares: bool = True
    own_capacity: bool = True
    """The 1.34 scheduler also checks a share against the first device of its slice."""


@dataclasses.dataclass(frozen=True)
class Terms:
    evict: bool = False
    shares: Shares | None = None


class Occupancy(Protocol):
    def in_shares(self, gpu_uuid: str) -> Mapping[str, Mapping[str, int]]:
        """What shares take of each of the GPU's devices."""

    def is_held(self, gpu_uuid: str) -> bool: ...


def offer(
    snapshot: Snapshot,
    terms: Terms,
    kept: Kept,
    occupancy: Occupancy,
    withheld: Collection[str] = (),
) -> Offer | None:
    """None while it is not known yet. No device is offered without the fields that guard it."""
    if snapshot is UNSCANNED:
        return None
    terms = terms if kept.shares else dataclasses.replace(terms, shares=None)
    dynamic, offers = snapshot.dynamic_mig and kept.counters, []
    room: dict[str, tuple[int, int, bool]] = {}
    hidden = set() if kept.taints else snapshot.faults.keys()
    functions = {f.address: f for f in snapshot.functions if not (f.obstacle or f.name in hidden)}
    for gpu in sorted(snapshot.gpus.values(), key=lambda gpu: gpu.minor):
        function = functions.pop(gpu.pci_address, None)
        if gpu.name in withheld:
            continue
        if dynamic and not gpu.layout.obstacle:  # So that making a partition hits the cache.
            gpu = replace(gpu, layout=replace(gpu.layout, own=(), mode_is_own=False))
        found = allocatable.of(gpu, dynamic=dynamic)
        devices = tuple(d for d in found if d.is_offered and d.name not in hidden)
        is_counted = terms.shares and (dynamic or function or not kept.own_capacity)
        taken = occupancy.in_shares(gpu.uuid) if is_counted else {}
        if terms.shares and not kept.own_capacity:
            room |= {device.name: _room(device, taken.get(device.name, {})) for device in devices}
        faults = tuple(f for f in snapshot.faults.items() if allocatable.gpu_name(f[0]) == gpu.name)
        is_linked = bool(function and kept.counters)
        own = _of_gpu(gpu, devices, snapshot.versions, faults, frozenset(taken), terms, is_linked)
        offers.append(own)
        # Where no counter tells the scheduler that the GPU is in use, its function is left out.
        is_uncounted = not (kept.counters and devices)
        if function and not (taken or (is_uncounted and occupancy.is_held(gpu.uuid))):
            offers.append(_of_function(function, snapshot, terms, own.counter_sets))
    offers += (_of_function(function, snapshot, terms, ()) for function in functions.values())
    return Offer(
        [device for found in offers for device in found.devices],
        [counter_set for found in offers for counter_set in found.counter_sets],
        sorted(room, key=room.__getitem__, reverse=True),
    )


def _of_function(
    function: Function, snapshot: Snapshot, terms: Terms, counter_sets: Sequence[CounterSet]
) -> Offer:
    device = Device(
        function.name,
        attributes.of_function(function, snapshot.gpu_of(function)),
        _amounts({"addressableMemory": function.addressable_bytes}),
        tuple(_taints(snapshot.faults.get(function.name), terms)),
        tuple(Consumption(found.name, found.counters) for found in counter_sets),
    )
    return Offer([device])


def _room(device: Allocatable, taken: Mapping[str, int]) -> tuple[int, int, bool]:
    memory = device.capacity.get("memory", 0) - taken.get("memory", 0)
    return -taken.get("shares", 0), memory, device.partition is None


@functools.lru_cache(maxsize=32)
def _of_gpu(
    gpu: Gpu,
    devices: tuple[Allocatable, ...],
    versions: nvml.Versions,
    faults: tuple[tuple[str, Fault], ...],
    shared: frozenset[str],
    terms: Terms,
    has_function: bool,
) -> Offer:
    has_counters = any(device.is_on_demand or device.is_partitionable for device in devices)
    left = counters.left(gpu.layout) if has_counters else _WHOLE if has_function else {}
    sick, in_use = dict(faults), [device for device in devices if device.name in shared]
    entries = []
    for device in devices:
        capacity = _capacity(device, terms.shares)
        room = _MAX_ATTRIBUTES_AND_CAPACITIES - len(capacity)
        entry = Device(
            device.name,
            dict(itertools.islice(attributes.of(device, versions).items(), room)),
            capacity,
            tuple(_taints(sick.get(device.name), terms)),
            tuple(_consumption(device, left, in_use)),
            allow_multiple_allocations=terms.shares is not None,
        )
        entries.append(entry)
    return Offer(entries, [CounterSet(_counter_set(gpu), _amounts(left))] if left else [])


def _taints(fault: Fault | None, terms: Terms) -> Iterator[Taint]:
    if fault:
        # The fault's own time, or each rewrite would start the pods' toleration periods anew.
        effect, since = "NoExecute" if terms.evict else "NoSchedule", fault.since
        if fault.unreachable:
            yield Taint(f"{DRIVER_NAME}/gpu-lost", effect, "", since)
        if fault.xid is not None:
            yield Taint(f"{DRIVER_NAME}/xid", effect, str(fault.xid), since)
        if fault.xid is None and not fault.unreachable:
            yield Taint(f"{DRIVER_NAME}/unavailable", effect, "", since)


def _capacity(device: Allocatable, shares: Shares | None) -> Amounts:
    if shares is None:
        return _amounts(device.capacity)
    capacity = shares.capacity(device.capacity)
    return {
        name: _shared_amount(total, shares.policy(name, total)) for name, total in capacity.items()
    }


@functools.lru_cache(maxsize=256)
def _shared_amount(total: int, policy: Policy) -> dict[str, object]:
    spell = quantity.spell
    valid = {"min": spell(policy.least), "max": spell(total)}
    if policy.least + policy.step <= total:  # The API server refuses a step that has no room.
        valid["step"] = spell(policy.step)
    return _amount(total) | {
        "requestPolicy": {"default": spell(policy.default), "validRange": valid}
    }


def _consumption(
    device: Allocatable, left: dict[str, int], shared: Sequence[Allocatable]
) -> Iterator[Consumption]:
    """A static partition's part is taken off the counters beforehand. The whole uses them all."""
    part = device.partition
    if device.is_on_demand or (left and not part):
        cost = counters.cost(part.profile, part.start) if part else left
        if device not in shared and any(overlap(device.slices, one.slices) for one in shared):
            # Schedulers without the fix for kubernetes#139034 do not count a share against
            # counters. So what overlaps a shared device asks for more than there is.
            cost = cost | {"memory": 2 * left["memory"]}
        yield Consumption(_counter_set(device.gpu), _amounts(cost))


def _counter_set(gpu: Gpu) -> str:
    return f"{gpu.name}-counter-set"


def _amounts(counts: dict[str, int]) -> Amounts:
    return {name: _amount(count) for name, count in counts.items()}


@functools.lru_cache(maxsize=256)
def _amount(count: int) -> dict[str, object]:
    """Shared, as a node has thousands of these and few that differ."""
    return {"value": quantity.spell(count)}
