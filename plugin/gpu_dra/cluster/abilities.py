"""Finds out by dry runs what the API server makes of a slice.

Its version does not tell its gates, and a real write would show the scheduler unguarded devices.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_dra import DRIVER_NAME
from gpu_dra.cluster import api, pool
from gpu_dra.devices.offer import Consumption, CounterSet, Device, Kept, Offer, Taint

_COUNTERS = CounterSet("trial", {"trial": {"value": "1"}})
_DEVICE = Device(
    "trial",
    taints=(Taint(f"{DRIVER_NAME}/trial", "NoSchedule"),),
    consumes_counters=(Consumption(_COUNTERS.name, _COUNTERS.counters),),
    allow_multiple_allocations=True,
)


class _Version(msgspec.Struct):
    minor: str


class Abilities(NamedTuple):
    kept: Kept = Kept()
    counters_apart: bool = False


def needed_for(client: api.Api, node: pool.Owner, offer: Offer) -> Abilities:
    """An offer of plain devices costs no request."""
    has_shares = any(device.allow_multiple_allocations for device in offer.devices)
    if not (offer.counter_sets or has_shares or any(device.taints for device in offer.devices)):
        return Abilities()
    found = of(client, node)
    if has_shares and client.request("GET", "/version", _Version).minor.rstrip("+") == "34":
        return found._replace(kept=found.kept._replace(own_capacity=False))
    return found


def of(client: api.Api, node: pool.Owner) -> Abilities:
    try:
        return _try(client, node, counters_apart=False)
    except api.StatusError as error:
        if error.code != 422:
            raise
        return _try(client, node, counters_apart=True)


def _try(client: api.Api, node: pool.Owner, *, counters_apart: bool) -> Abilities:
    trial = pool.slices(node, Offer([_DEVICE], [_COUNTERS]), 1, counters_apart=counters_apart)[-1]
    body = replace(trial, metadata=replace(trial.metadata, name="", generate_name="dry-run-"))
    stored = client.request("POST", pool.PATH, pool.Slice, query={"dryRun": "All"}, body=body)
    [device] = stored.spec.devices or [Device("")]
    fields = device.taints, device.consumes_counters, device.allow_multiple_allocations
    return Abilities(Kept(*map(bool, fields)), counters_apart)
