"""Plans for an inherited claim. Nothing here touches the node.

The kubelet keeps the Go plugin's answer for container restarts, so the claim keeps those CDI IDs.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpu_cdi.spec import NO_EDITS
from gpu_dra.claims import label
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.claims.holders import Want
from gpu_dra.claims.inherit.steps import MpsDeployment
from gpu_dra.claims.plan import Plan
from gpu_dra.claims.record import Grant, Part, Record
from gpu_dra.devices import claim_spec
from gpu_dra.devices.claim_spec import SpecDevice, WriteSpec
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import Site
from gpu_dra.devices.target import Target


def grants(uid: str, results: Iterable[Result], gpu_uuids: Mapping[str, str]) -> tuple[Grant, ...]:
    return tuple(
        Grant.of(result, gpu_uuids[result.device], (claim_spec.device_id(uid, result.device),))
        for result in results
    )


def again(
    claim: ClaimRef, allocation: Allocation, snapshot: Snapshot, site: Site, earlier: Record
) -> Plan:
    """For a repeated prepare."""
    devices = {result.device: snapshot.device(result.device) for result in allocation.results}
    granted = grants(claim.uid, allocation.results, {n: d.gpu.uuid for n, d in devices.items()})
    record = replace(earlier, claim=claim, grants=granted, pods=allocation.pods)
    changes = (step for step in earlier.steps if not isinstance(step, WriteSpec))
    owned = [
        devices[name] for name in {grant.device for grant in granted if not grant.admin_access}
    ]
    in_part = {part.device for part in earlier.parts}
    whole = (Part(device.gpu.uuid, device.name) for device in owned if device.name not in in_part)
    return Plan(
        replace(record, steps=(*changes, spec(record, snapshot, site))),
        owned,
        [Want(part, {}) for part in (*earlier.parts, *whole)],
    )


def spec(record: Record, snapshot: Snapshot, site: Site) -> WriteSpec:
    """Like the Go plugin's, it needs no other spec."""
    daemons = (step for step in record.steps if isinstance(step, MpsDeployment))
    edits = {name: daemon.edits for daemon in daemons for name in daemon.devices}
    devices = tuple(
        SpecDevice(Target.of(snapshot.device(name)), edits=edits.get(name, NO_EDITS))
        for name in dict.fromkeys(grant.device for grant in record.grants)
    )
    annotations = label.write(record.claim, record.grants, record.parts)
    return WriteSpec(record.claim.uid, site.cdi_root, devices, annotations, stands_alone=True)
