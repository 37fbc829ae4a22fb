"""The annotations on a claim's CDI spec, which say what it means without the record."""

import re

import msgspec

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.part import Part
from gpu_dra.claims.record import Grant
from gpu_dra.devices.allocatable import gpu_name

_CLAIM = f"{DRIVER_NAME}/claim"
_HELD = f"{DRIVER_NAME}/held"
_ADMIN = f"{DRIVER_NAME}/admin-access"
_PARTS = f"{DRIVER_NAME}/parts"
_PAIR = re.compile(r"([\w-]+)=([\w-]+)", re.ASCII)


def write(claim: ClaimRef, grants: tuple[Grant, ...], parts: tuple[Part, ...]) -> dict[str, str]:
    pairs: dict[str, list[str]] = {}
    for grant in grants:
        key = _ADMIN if grant.admin_access else _HELD
        pairs.setdefault(key, []).append(f"{grant.device}={grant.gpu_uuid}")
    lists = {key: ",".join(entries) for key, entries in pairs.items()}
    if parts:
        lists[_PARTS] = msgspec.json.encode(parts).decode()
    return {_CLAIM: f"{claim.namespace}/{claim.name}", **lists}


def claim(uid: str, annotations: dict[str, str]) -> ClaimRef:
    namespace, _, name = annotations.get(_CLAIM, "").partition("/")
    return ClaimRef(uid, namespace, name)


def held(annotations: dict[str, str]) -> set[str]:
    named = (uuid for _, uuid in _PAIR.findall(annotations.get(_HELD, "")))
    return {*named, *(part.gpu_uuid for part in parts(annotations))}


def parts(annotations: dict[str, str]) -> tuple[Part, ...]:
    try:
        return msgspec.json.decode(annotations.get(_PARTS, "[]"), type=tuple[Part, ...])
    except msgspec.DecodeError:
        return ()


def uuids_by_gpu(annotations: dict[str, str]) -> dict[str, str]:
    pairs = (pair for key in (_HELD, _ADMIN) for pair in _PAIR.findall(annotations.get(key, "")))
    return {gpu_name(device): uuid for device, uuid in pairs}
