"""Plans for an inherited claim. Nothing here touches the node.

The kubelet keeps the Go plugin's answer for container restarts, so the claim keeps those CDI IDs.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpu_cdi.spec import NO_EDITS
from gpu_dra.claims import label
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.claims.features import passthrough
from gpu_dra.claims.inherit.steps import MpsDeployment
from gpu_dra.claims.part import Part, Want
from gpu_dra.claims.plan import Plan
from gpu_dra.claims.record import Grant, Record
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
    passed = {r.device: g for r, g in passthrough.passages(allocation, snapshot, earlier.parts)}
    names = {result.device for result in allocation.results} - passed.keys()
    devices = {name: snapshot.device(name) for name in names}
    uuids = {n: d.gpu.uuid for n, d in devices.items()} | {n: p.uuid for n, p in passed.items()}
    granted = grants(claim.uid, allocation.results, uuids)
    daemons = (step for step in earlier.steps if isinstance(step, MpsDeployment))
    edits = {name: daemon.edits for daemon in daemons for name in daemon.devices}
    in_spec = tuple(
        SpecDevice(
            passed[name].target if name in passed else Target.of(devices[name]),
            edits=edits.get(name, NO_EDITS),
        )
        for name in dict.fromkeys(grant.device for grant in granted)
    )
    # Like the Go plugin's, it needs no other spec.
    annotations = label.write(claim, granted, earlier.parts)
    spec = WriteSpec(claim.uid, site.cdi_root, in_spec, annotations, stands_alone=True)
    steps = (*(step for step in earlier.steps if not isinstance(step, WriteSpec)), spec)
    owned = {grant.device for grant in granted if not grant.admin_access}
    whole = (Part(uuids[name], name) for name in owned - {part.device for part in earlier.parts})
    return Plan(
        replace(earlier, claim=claim, grants=granted, steps=steps, pods=allocation.pods),
        [devices[name] for name in owned & names],
        [Want(part, {}) for part in (*earlier.parts, *whole)],
    )
