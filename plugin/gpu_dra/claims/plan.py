"""Works out what a claim needs. Nothing here touches the node."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpu_cdi.spec import NO_EDITS, Edits
from gpu_dra import DRIVER_NAME
from gpu_dra.claims import label, metadata, passthrough, sharing, use
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.claims.holders import Want
from gpu_dra.claims.record import FORMAT_VERSION, Grant, Part, Record, RecordedStep, Share, in_order
from gpu_dra.claims.use import Use
from gpu_dra.devices import mig
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.claim_spec import SpecDevice, WriteSpec
from gpu_dra.devices.metadata import WriteMetadata
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import Site
from gpu_dra.devices.target import Target
from gpu_dra.devices.vfio.nodes import VfioTarget
from gpu_dra.errors import PluginError

_Files = WriteSpec | WriteMetadata
_Key = tuple[str, str | None]
_Given = list[tuple[Result, Target | VfioTarget, str]]
"""Each result with its device, and the UUID by which it is held."""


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
    passages = passthrough.of(allocation, snapshot, earlier)

    devices = list({one.device.name: one.device for one in owned}.values())
    steps: list[RecordedStep] = list(mig.steps(claim.uid, devices))
    steps += (step for _, how in arranged for step in how.steps)
    steps += (step for passage in passages for step in passage.steps(claim.uid))
    wants = [_want(one, how.terms) for one, how in arranged]
    parts = [want.part for want in wants if want.part.size or want.part.share]
    for passage in passages:
        devices += passage.devices
        parts += passage.parts
        wants += (Want(part, {}) for part in passage.parts)

    edits = {_key(one.result): how.edits for one, how in arranged}
    given: _Given = [(one.result, Target.of(one.device), one.device.gpu.uuid) for one in uses]
    given += ((passage.result, passage.target, passage.uuid) for passage in passages)
    in_spec = _spec_devices(given, edits)
    if site.has_metadata:
        steps.append(files := metadata.step(claim, allocation, snapshot, site.metadata_root))
        for result in allocation.results:
            mount = metadata.edits(files, claim, allocation, result.main_request)
            device = in_spec[_key(result)]
            in_spec[_key(result)] = replace(device, additions=device.additions + mount)

    grants = tuple(Grant.of(r, uuid, in_spec[_key(r)].cdi_ids(claim.uid)) for r, _, uuid in given)
    annotations = label.write(claim, grants, tuple(parts))
    steps.append(WriteSpec(claim.uid, site.cdi_root, tuple(in_spec.values()), annotations))
    held = tuple(dict.fromkeys(want.part.gpu_uuid for want in wants))
    record = Record(FORMAT_VERSION, claim, held, grants, in_order(steps), tuple(parts))
    return Plan(replace(record, pods=allocation.pods), devices, wants)


def _spec_devices(given: _Given, edits: Mapping[_Key, Edits]) -> dict[_Key, SpecDevice]:
    found: dict[_Key, SpecDevice] = {}
    for result, target, _ in given:
        # A device's first share has the Go plugin's name, which the kubelet keeps over a reboot.
        suffix = result.share_id if any(name == result.device for name, _ in found) else None
        found.setdefault(
            _key(result), SpecDevice(target, suffix, edits.get(_key(result), NO_EDITS))
        )
    return found


def _want(one: Use, terms: str) -> Want:
    gpu, slices, capacity = one.device.gpu, one.device.slices or range(0), dict(one.capacity)
    if one.device.is_partitionable and gpu.memory_bytes:
        capacity["memory"] = gpu.memory_bytes  # As it is published where counters are dropped.
    share = Share(dict(one.amounts), dict(one.capacity), terms) if one.result.share_id else None
    return Want(Part(gpu.uuid, one.device.name, slices.start, len(slices), share), capacity)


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
    # Files are replaced in one go, as a container may be restarting.
    files = {step.file for step in planned.steps if isinstance(step, _Files)}
    return [
        step
        for step in reversed(prepared.steps if prepared.grants else ())
        if step not in planned.steps and not (isinstance(step, _Files) and step.file in files)
    ]


def _devices(record: Record) -> str:
    return ", ".join(
        [f"{grant.device} ({grant.gpu_uuid})" for grant in record.grants] or record.held
    )
