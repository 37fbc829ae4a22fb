"""The annotations on a claim's CDI spec, from which a lost record can be rebuilt."""

import re

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef

_CLAIM = f"{DRIVER_NAME}/claim"
_HELD = f"{DRIVER_NAME}/held"


def write(claim: ClaimRef, held: tuple[str, ...]) -> dict[str, str]:
    return {_CLAIM: f"{claim.namespace}/{claim.name}", _HELD: ",".join(held)}


def read(uid: str, annotations: dict[str, str]) -> tuple[ClaimRef, set[str]]:
    namespace, _, name = annotations.get(_CLAIM, "").partition("/")
    return ClaimRef(uid, namespace, name), set(
        re.findall(r"GPU-[\w-]+", annotations.get(_HELD, ""))
    )
