"""Works out what a claim needs. Nothing here touches the node."""

from typing import NamedTuple

from msgspec.structs import replace

from gpu_cdi.spec import NO_EDITS
from gpu_dra import DRIVER_NAME
from gpu_dra.claims import label, sharing, use
from gpu_dra.claims.claim import Allocation, ClaimRef
from gpu_dra.claims.holders import Want
from gpu_dra.claims.record import FORMAT_VERSION, Grant, Part, Record, RecordedStep, Share, in_order
from gpu_dra.claims.use import Use
from gpu_dra.devices import mig
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.claim_spec import SpecDevice, WriteSpec
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import Site
from gpu_dra.devices.target import Target
from gpu_dra.errors import PluginError


class Plan(NamedTuple):
    record: Record
    devices: list[Allocatable]
    """Those that must be healthy. Admin access gets at a faulty one, to diagnose it."""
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


def plan(
    claim: ClaimRef,
    allocation: Allocation,
    snapshot: Snapshot,
    site: Site,
    earlier: Record | None = None,
) -> Plan:
    uses = use.of(allocation, snapshot, site.shares, earlier)
    owned = [one for one in uses if not one.result.admin_access]
    arranged = list(zip(owned, sharing.arrange(claim.uid, owned, site), strict=True))
    devices = list({one.device.name: one.device for one in owned}.values())

    wants = [_want(one, how.terms) for one, how in arranged]
    parts = tuple(want.part for want in wants if want.part.size or want.part.share)
    edits = {_key(one): how.edits for one, how in arranged}
    in_spec: dict[tuple[str, str | None], SpecDevice] = {}
    for one in uses:
        # A device's first share has the Go plugin's name, which the kubelet keeps over a reboot.
        is_further = any(name == one.device.name for name, _ in in_spec)
        suffix = one.result.share_id if is_further else None
        device = SpecDevice(Target.of(one.device), suffix, edits.get(_key(one), NO_EDITS))
        in_spec.setdefault(_key(one), device)
    grants = tuple(
        Grant.of(one.result, one.device.gpu.uuid, in_spec[_key(one)].cdi_ids(claim.uid))
        for one in uses
    )
    sharing_steps = (step for _, how in arranged for step in how.steps)
    changes = in_order([*mig.steps(claim.uid, devices), *sharing_steps])
    annotations = label.write(claim, grants, parts)
    spec = WriteSpec(claim.uid, site.cdi_root, tuple(in_spec.values()), annotations)
    held = tuple(dict.fromkeys(device.gpu.uuid for device in devices))
    record = Record(FORMAT_VERSION, claim, held, grants, (*changes, spec), parts, allocation.pods)
    return Plan(record, devices, wants)


def _want(one: Use, terms: str) -> Want:
    gpu, slices, capacity = one.device.gpu, one.device.slices or range(0), dict(one.capacity)
    if one.device.is_partitionable and gpu.memory_bytes:
        capacity["memory"] = gpu.memory_bytes  # As it is published where counters are dropped.
    share = Share(dict(one.amounts), dict(one.capacity), terms) if one.result.share_id else None
    return Want(Part(gpu.uuid, one.device.name, slices.start, len(slices), share), capacity)


def _key(one: Use) -> tuple[str, str | None]:
    return one.result.device, one.result.share_id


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
    # A spec is replaced in one go, as a container may be restarting.
    files = {step.file for step in planned.steps if isinstance(step, WriteSpec)}
    return [
        step
        for step in reversed(prepared.steps if prepared.grants else ())
        if step not in planned.steps and not (isinstance(step, WriteSpec) and step.file in files)
    ]


def _devices(record: Record) -> str:
    return ", ".join(
        [f"{grant.device} ({grant.gpu_uuid})" for grant in record.grants] or record.held
    )
