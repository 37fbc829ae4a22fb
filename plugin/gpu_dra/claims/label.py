"""The annotations on a claim's CDI spec, which say what it means without the record."""

import re

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.claims.record import Grant

_CLAIM = f"{DRIVER_NAME}/claim"
_HELD = f"{DRIVER_NAME}/held"
_ADMIN = f"{DRIVER_NAME}/admin-access"
_PAIR = re.compile(r"([\w-]+)=(GPU-[\w-]+)", re.ASCII)


def write(claim: ClaimRef, grants: tuple[Grant, ...]) -> dict[str, str]:
    pairs: dict[str, list[str]] = {}
    for grant in grants:
        key = _ADMIN if grant.admin_access else _HELD
        pairs.setdefault(key, []).append(f"{grant.device}={grant.gpu_uuid}")
    lists = {key: ",".join(entries) for key, entries in pairs.items()}
    return {_CLAIM: f"{claim.namespace}/{claim.name}", **lists}


def claim(uid: str, annotations: dict[str, str]) -> ClaimRef:
    namespace, _, name = annotations.get(_CLAIM, "").partition("/")
    return ClaimRef(uid, namespace, name)


def held(annotations: dict[str, str]) -> set[str]:
    return {uuid for _, uuid in _PAIR.findall(annotations.get(_HELD, ""))}


def uuids_by_device(annotations: dict[str, str]) -> dict[str, str]:
    return dict(pair for key in (_HELD, _ADMIN) for pair in _PAIR.findall(annotations.get(key, "")))
