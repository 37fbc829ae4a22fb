"""The ResourceSlices that make up this node's pool, as values."""

import hashlib
from collections.abc import Sequence

import msgspec

from gpu_dra import DRIVER_NAME
from gpu_dra.devices.offer import Device

_MAX_DEVICES = 128
_MAX_DEVICES_WITH_TAINTS = 64
_MAX_NAME = 253


class _Value(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class Owner(_Value, frozen=True):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(_Value, frozen=True):
    name: str = ""
    generate_name: str = ""
    uid: str = ""
    resource_version: str = ""
    owner_references: tuple[Owner, ...] = ()


class Pool(_Value, frozen=True):
    name: str
    generation: int
    resource_slice_count: int


class SliceSpec(_Value, frozen=True):
    driver: str
    node_name: str
    pool: Pool
    devices: tuple[Device, ...] | None = None
    """The API server gives null for none."""


class Slice(_Value, frozen=True):
    metadata: Metadata
    spec: SliceSpec
    api_version: str = ""
    kind: str = ""


def selector(node_name: str) -> str:
    return f"spec.driver={DRIVER_NAME},spec.nodeName={node_name}"


def slices(node: Owner, devices: Sequence[Device], generation: int) -> list[Slice]:
    """With no devices there is one empty slice, which shows that the plugin is alive."""
    size = _MAX_DEVICES_WITH_TAINTS if any(d.taints for d in devices) else _MAX_DEVICES
    groups = [tuple(devices[at : at + size]) or None for at in range(0, len(devices) or 1, size)]
    pool = Pool(node.name, generation, len(groups))
    return [
        Slice(
            Metadata(_name(node.name, index), owner_references=(node,)),
            SliceSpec(DRIVER_NAME, node.name, pool, group),
            "resource.k8s.io/v1",
            "ResourceSlice",
        )
        for index, group in enumerate(groups)
    ]


def same(stored: Sequence[Slice], wanted: Sequence[Slice]) -> bool:
    def content(pool: Sequence[Slice]) -> dict[str, object]:
        return {s.metadata.name: (s.metadata.owner_references, s.spec) for s in pool}

    return content(stored) == content(wanted)


def _name(node_name: str, index: int) -> str:
    """Fixed, so a create that is sent twice makes one slice. The scheduler goes by name order."""
    name = f"{index:05x}-{DRIVER_NAME}-{node_name}"
    if len(name) <= _MAX_NAME:
        return name
    return name[: _MAX_NAME - 16] + hashlib.sha256(node_name.encode()).hexdigest()[:16]
