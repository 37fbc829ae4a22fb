"""Fetches a claim's allocation: one GET for each prepare, and no watch."""

import threading

import msgspec
from msgspec.structs import replace

from gpu_dra.claims.claim import NAME, Allocation, ClaimRef, ClaimStatus
from gpu_dra.cluster import api
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError

# A burst is quicker on a few warm connections than with a TLS handshake for every claim.
_WARM_CONNECTIONS = 4
# After this wait a request opens its own, so that slow requests hold up no other for long.
_QUEUE_SECONDS = 0.5


class _GoneError(PluginError):
    pass


class _Annotations(msgspec.Struct, frozen=True):
    alias: str = msgspec.field(default="", name="resource.kubernetes.io/pod-claim-name")


class _Metadata(msgspec.Struct):
    uid: str
    annotations: _Annotations = _Annotations()


class _Claim(msgspec.Struct):
    metadata: _Metadata
    status: ClaimStatus | None = None


class ClaimReader:
    def __init__(self, client: api.Api, node_name: str) -> None:
        self._api = client
        self._node_name = node_name
        self._connections = threading.Semaphore(_WARM_CONNECTIONS)

    def fetch(self, claim: ClaimRef, deadline: Deadline) -> Allocation:
        if not (NAME.fullmatch(claim.namespace) and NAME.fullmatch(claim.name)):
            raise PluginError("that is no namespace and name of a Kubernetes object")
        try:
            found = deadline.retry(lambda: self._get(claim, deadline))
        except api.StatusError as error:
            # A proxy, or a server without this API, says 404 of claims that exist.
            if error.code == 404 and error.subject == claim.name:
                raise _GoneError(
                    "the ResourceClaim was not found; create it, or delete the pod"
                ) from error
            raise
        if found.metadata.uid != claim.uid:
            raise _GoneError(
                f"it was replaced: its UID is now {found.metadata.uid}, not {claim.uid}; "
                "delete the pod and create it again"
            )
        if (allocation := (found.status or ClaimStatus()).allocated) is None:
            raise _GoneError(
                "it is not allocated; let the scheduler place the pod, without spec.nodeName"
            )
        return replace(allocation, pod_claim_name=found.metadata.annotations.alias)

    def is_gone(self, claim: ClaimRef, deadline: Deadline) -> bool:
        if not claim.name:
            # There is nothing to look up, but nothing counts as gone while the server is down.
            path = f"/api/v1/nodes/{self._node_name}"
            self._api.request("GET", path, object, seconds=deadline.remaining())
            return True
        try:
            self.fetch(claim, deadline)
        except _GoneError:
            return True
        return False

    def _get(self, claim: ClaimRef, deadline: Deadline) -> _Claim:
        path = f"{api.RESOURCE_API}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
        is_warm = self._connections.acquire(timeout=min(_QUEUE_SECONDS, deadline.remaining() / 2))
        try:
            deadline.check()
            seconds = min(api.REQUEST_SECONDS, deadline.remaining())
            return self._api.request("GET", path, _Claim, seconds=seconds)
        finally:
            if is_warm:
                self._connections.release()
