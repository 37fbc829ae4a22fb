"""Kubernetes' device metadata: a JSON file for each request, mounted into containers."""

import os
import shutil
from collections.abc import Iterator, Sequence

import msgspec

from gpu_cdi import atomic
from gpu_cdi.files import READ_ONLY
from gpu_cdi.spec import Edits, Mount
from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import NAME, Result
from gpu_dra.claims.demand import Demand, Need
from gpu_dra.deadline import Deadline
from gpu_dra.devices import attributes
from gpu_dra.devices.step import FileStep, Node
from gpu_dra.errors import PluginError

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


def needs(demand: Demand) -> Iterator[Need]:
    if not demand.site.has_metadata:
        return
    claim, allocation, alias = demand.claim, demand.allocation, demand.allocation.pod_claim_name
    by_request: dict[str, list[Result]] = {}
    for result in allocation.results:
        by_request.setdefault(_checked(result.main_request), []).append(result)
    contents = tuple((request, _content(demand, found)) for request, found in by_request.items())
    files = WriteMetadata(claim.uid, demand.site.metadata_root, contents)
    kind = "resourceclaimtemplates" if alias else "resourceclaims"
    folder = f"{_IN_CONTAINER}/{kind}/{_checked(alias or claim.name)}"
    for result in allocation.results:
        path = f"{folder}/{result.main_request}/{DRIVER_NAME}-metadata.json"
        mount = Mount(files.file_of(result.main_request), path, READ_ONLY)
        yield Need(result, (files,), additions=Edits(mounts=(mount,)))


class WriteMetadata(FileStep, frozen=True, tag="metadata"):
    root: str
    contents: tuple[tuple[str, str], ...] = ()
    """Each with its request's name."""

    @property
    def file(self) -> str:
        return f"{self.root}/{self.claim_uid}"

    def file_of(self, request: str) -> str:
        return f"{self.file}/{request}.json"

    def apply(self, node: Node, deadline: Deadline) -> None:
        for request, content in self.contents:
            atomic.write(self.file_of(request), content.encode(), mode=0o644)

    def undo(self, node: Node, deadline: Deadline) -> None:
        if os.path.exists(self.file):
            shutil.rmtree(self.file)


def _content(demand: Demand, results: Sequence[Result]) -> str:
    alias = demand.allocation.pod_claim_name
    devices = [
        {"driver": DRIVER_NAME, "pool": result.pool, "name": result.device}
        | {"attributes": attributes.by_name(result.device, demand.snapshot)}
        for result in results
    ]
    document = {
        "kind": "DeviceMetadata",
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "metadata": {**msgspec.structs.asdict(demand.claim), "generation": 1},
        **({"podClaimName": alias} if alias else {}),
        "requests": [{"name": results[0].request, "devices": devices}],
    }
    return f"{msgspec.json.format(msgspec.json.encode(document)).decode()}\n"


def _checked(name: str) -> str:
    """It becomes part of a path, and anyone can write the annotation that names a pod's claim."""
    if not NAME.fullmatch(name):
        raise PluginError(
            f"{name!r:.70} is not a name that Kubernetes makes; create the claim anew"
        )
    return name
