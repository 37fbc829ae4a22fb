"""Plans Kubernetes' device metadata: a JSON file for each request, mounted into containers."""

import re
from collections.abc import Sequence

import msgspec

from gpu_cdi.files import READ_ONLY
from gpu_cdi.spec import Edits, Mount
from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.devices import attributes
from gpu_dra.devices.metadata import WriteMetadata
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.errors import PluginError

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def step(claim: ClaimRef, allocation: Allocation, snapshot: Snapshot, root: str) -> WriteMetadata:
    by_request: dict[str, list[Result]] = {}
    for result in allocation.results:
        by_request.setdefault(_checked(result.main_request), []).append(result)
    contents = (
        (r, _content(claim, allocation, found, snapshot)) for r, found in by_request.items()
    )
    return WriteMetadata(claim.uid, root, tuple(contents))


def edits(files: WriteMetadata, claim: ClaimRef, allocation: Allocation, request: str) -> Edits:
    alias = allocation.pod_claim_name
    kind = "resourceclaimtemplates" if alias else "resourceclaims"
    folder = f"{_IN_CONTAINER}/{kind}/{_checked(alias or claim.name)}/{request}"
    mount = Mount(files.file_of(request), f"{folder}/{DRIVER_NAME}-metadata.json", READ_ONLY)
    return Edits(mounts=(mount,))


def _content(
    claim: ClaimRef, allocation: Allocation, results: Sequence[Result], snapshot: Snapshot
) -> str:
    devices = [
        {"driver": DRIVER_NAME, "pool": result.pool, "name": result.device}
        | {"attributes": attributes.by_name(result.device, snapshot)}
        for result in results
    ]
    document = {
        "kind": "DeviceMetadata",
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "metadata": {**msgspec.structs.asdict(claim), "generation": 1},
        **({"podClaimName": allocation.pod_claim_name} if allocation.pod_claim_name else {}),
        "requests": [{"name": results[0].request, "devices": devices}],
    }
    return f"{msgspec.json.format(msgspec.json.encode(document)).decode()}\n"


def _checked(name: str) -> str:
    """It becomes part of a path, and anyone can write the annotation that names a pod's claim."""
    if not _NAME.fullmatch(name):
        raise PluginError(
            f"{name!r:.70} is not a name that Kubernetes makes; create the claim anew"
        )
    return name
