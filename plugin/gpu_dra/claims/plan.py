"""Works out what a claim needs. Nothing here touches the node."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpu_cdi.spec import NO_EDITS
from gpu_dra import DRIVER_NAME
from gpu_dra.claims import features, label
from gpu_dra.claims.claim import Allocation, Result
from gpu_dra.claims.demand import Demand, Given, Need
from gpu_dra.claims.part import Want
from gpu_dra.claims.record import FORMAT_VERSION, Grant, Record, RecordedStep, in_order
from gpu_dra.devices.allocatable import Allocatable, type_of
from gpu_dra.devices.claim_spec import SpecDevice, WriteSpec
from gpu_dra.devices.step import FileStep
from gpu_dra.errors import PluginError

_Key = tuple[str, str | None]


class Plan(NamedTuple):
    record: Record
    devices: list[Allocatable]
    """Those that must be healthy."""
    wants: list[Want]
    """What must be free."""


def own_part(allocation: Allocation, node_name: str) -> Allocation:
    """Without the results of other drivers and other nodes."""
    ours = [result for result in allocation.results if result.driver == DRIVER_NAME]
    here = [result for result in ours if result.pool == node_name]
    if not here:
        elsewhere = "".join(f" ({r.device} is in pool {r.pool})" for r in ours[:1])
        raise PluginError(
            f"it has no {DRIVER_NAME} device on node {node_name}{elsewhere}; "
            "let the scheduler place the pod, and check the plugin's NODE_NAME"
        )
    return replace(allocation, results=tuple(here))


def plan(demand: Demand) -> Plan:
    claim, needs = demand.claim, [need for of in features.NEEDS for need in of(demand)]
    given = [(need.result, need.given) for need in needs if need.given]
    in_spec, wants = _spec_devices(given, needs), list(_wants(given, needs))
    grants = tuple(Grant.of(r, g.uuid, in_spec[_key(r)].cdi_ids(claim.uid)) for r, g in given)
    parts = tuple(part for part, _ in wants if part.share or type_of(part.device) != "gpu")
    annotations = label.write(claim, grants, parts)
    spec = WriteSpec(claim.uid, demand.site.cdi_root, tuple(in_spec.values()), annotations)
    steps = in_order([*(step for need in needs for step in need.steps), spec])
    held = tuple(dict.fromkeys(want.part.gpu_uuid for want in wants))
    record = Record(FORMAT_VERSION, claim, held, grants, steps, parts, demand.allocation.pods)
    return Plan(record, list({d.name: d for _, g in given for d in g.healthy}.values()), wants)


def _spec_devices(
    given: Sequence[tuple[Result, Given]], needs: Sequence[Need]
) -> dict[_Key, SpecDevice]:
    found: dict[_Key, SpecDevice] = {}
    for result, one in given:
        # A device's first share has the Go plugin's name, which the kubelet keeps over a reboot.
        suffix = result.share_id if any(name == result.device for name, _ in found) else None
        found.setdefault(_key(result), SpecDevice(one.target, suffix))
    for need in needs:
        if need.edits is not NO_EDITS or need.additions is not NO_EDITS:
            device = found[_key(need.result)]
            edits, additions = device.edits + need.edits, device.additions + need.additions
            found[_key(need.result)] = replace(device, edits=edits, additions=additions)
    return found


def _wants(given: Sequence[tuple[Result, Given]], needs: Sequence[Need]) -> Iterator[Want]:
    for result, one in given:
        terms = ", ".join(need.terms for need in needs if need.terms and need.result is result)
        for part, capacity in one.wants:
            share = replace(part.share, terms=terms) if part.share and terms else part.share
            yield Want(replace(part, share=share), capacity)


def _key(result: Result) -> _Key:
    return result.device, result.share_id


def check_unchanged(prepared: Record, planned: Record) -> None:
    """A running pod may use what was prepared, and the kubelet keeps the first answer's IDs."""
    is_same = prepared.grants == planned.grants
    if not (is_same or (not prepared.grants and set(prepared.held) <= set(planned.held))):
        raise PluginError(
            f"it was prepared with {_devices(prepared)} but now means {_devices(planned)}; "
            "delete the pods that use it, so that it is released and prepared anew"
        )


def outdated_steps(prepared: Record, planned: Record) -> list[RecordedStep]:
    """Those that changed settings have replaced. A rebuilt record's steps are only a guess."""
    files = {step.file for step in planned.steps if isinstance(step, FileStep)}
    return [
        step
        for step in reversed(prepared.steps if prepared.grants else ())
        if step not in planned.steps and not (isinstance(step, FileStep) and step.file in files)
    ]


def _devices(record: Record) -> str:
    return ", ".join(
        [f"{grant.device} ({grant.gpu_uuid})" for grant in record.grants] or record.held
    )
