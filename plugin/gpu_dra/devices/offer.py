"""The devices as the scheduler sees them: capacities, counters and taints."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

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


def offer(
    snapshot: Snapshot,
    terms: Terms,
    kept: Kept,
    in_shares: Callable[[str], Mapping[str, Mapping[str, int]]],
    withheld: Collection[str] = (),
) -> Offer | None:
    """None while it is not known yet. No device is offered without the fields that guard it.

    `in_shares` gives what shares take of each device of a GPU's UUID.
    """
    if snapshot is UNSCANNED:
        return None
    terms = terms if kept.shares else dataclasses.replace(terms, shares=None)
    dynamic, offers = snapshot.dynamic_mig and kept.counters, []
    room: dict[str, tuple[int, int, bool]] = {}
    for gpu in sorted(snapshot.gpus.values(), key=lambda gpu: gpu.minor):
        if gpu.name in withheld:
            continue
        if dynamic and not gpu.layout.obstacle:  # So that making a partition hits the cache.
            gpu = replace(gpu, layout=replace(gpu.layout, own=(), mode_is_own=False))
        devices = tuple(
            device
            for device in allocatable.of(gpu, dynamic=dynamic)
            if device.is_offered and (kept.taints or device.name not in snapshot.faults)
        )
        taken = in_shares(gpu.uuid) if terms.shares and (dynamic or not kept.own_capacity) else {}
        if terms.shares and not kept.own_capacity:
            room |= {device.name: _room(device, taken.get(device.name, {})) for device in devices}
        faults = tuple(f for f in snapshot.faults.items() if allocatable.gpu_name(f[0]) == gpu.name)
        offers.append(_of_gpu(gpu, devices, snapshot.versions, faults, frozenset(taken), terms))
    return Offer(
        [device for found in offers for device in found.devices],
        [counter_set for found in offers for counter_set in found.counter_sets],
        sorted(room, key=room.__getitem__, reverse=True),
    )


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
) -> Offer:
    has_counters = any(device.is_on_demand or device.is_partitionable for device in devices)
    left, sick = counters.left(gpu.layout) if has_counters else {}, dict(faults)
    in_use = [device for device in devices if device.name in shared]
    return Offer(
        [
            Device(
                device.name,
                attributes.of(device, versions),
                _capacity(device, terms.shares),
                tuple(_taints(sick.get(device.name), terms)),
                tuple(_consumption(device, left, in_use)),
                allow_multiple_allocations=terms.shares is not None,
            )
            for device in devices
        ],
        [CounterSet(_counter_set(gpu), _amounts(left))] if left else [],
    )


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
    if device.is_on_demand or device.is_partitionable:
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
