"""A ResourceClaim, as far as the plugin reads it."""

import re
from typing import Any

import msgspec

# A UID becomes part of file names and CDI names. Kubernetes makes UUIDs.
UID = re.compile(r"[A-Za-z0-9]([\w-]{0,126}[A-Za-z0-9])?", re.ASCII)
# Names become part of paths and URLs.
NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


class ClaimRef(msgspec.Struct, frozen=True):
    uid: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid

    @property
    def has_valid_uid(self) -> bool:
        return UID.fullmatch(self.uid) is not None

    @property
    def log_fields(self) -> dict[str, str]:
        return {"namespace": self.namespace, "name": self.name, "uid": self.uid}


class Result(msgspec.Struct, frozen=True, rename="camel"):
    request: str
    """`main`, or `main/sub` for a subrequest."""
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str] | None = None

    @property
    def main_request(self) -> str:
        return self.request.partition("/")[0]


class Opaque(msgspec.Struct, frozen=True):
    driver: str
    parameters: Any = None


class Config(msgspec.Struct, frozen=True):
    opaque: Opaque | None = None
    source: str = "FromClaim"
    requests: tuple[str, ...] | None = None


class Allocation(msgspec.Struct, frozen=True):
    """A claim's `status.allocation.devices`. It also holds the entries of other drivers."""

    results: tuple[Result, ...] = ()
    config: tuple[Config, ...] = ()
    pods: dict[str, str] = {}
    """The names of those that the claim was reserved for, by UID."""
    pod_claim_name: str = ""
    """What its pod calls a claim that was made from a template."""


class _Allocated(msgspec.Struct, frozen=True):
    devices: Allocation = msgspec.field(default_factory=Allocation)


class _Consumer(msgspec.Struct, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class ClaimStatus(msgspec.Struct, frozen=True, rename="camel"):
    allocation: _Allocated | None = None
    reserved_for: tuple[_Consumer, ...] | None = None

    @property
    def allocated(self) -> Allocation | None:
        if self.allocation is None:
            return None
        pods = {one.uid: one.name for one in self.reserved_for or () if one.resource == "pods"}
        return msgspec.structs.replace(self.allocation.devices, pods=pods)
