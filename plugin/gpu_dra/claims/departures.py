"""The claims that this node still holds though the API server says that they are gone."""

import threading
import time
from typing import Protocol

from gpu_dra.claims.claim import Allocation, ClaimRef
from gpu_dra.deadline import Deadline


class ClaimSource(Protocol):
    def fetch(self, claim: ClaimRef, deadline: Deadline) -> Allocation: ...

    def is_gone(self, claim: ClaimRef, deadline: Deadline) -> bool:
        """Deleted, replaced or deallocated. Raises if the API server does not say."""


class Departures:
    def __init__(self, source: ClaimSource) -> None:
        self._source = source
        self._guard = threading.Lock()
        self._since: dict[str, float] = {}

    def seconds_gone(self, claim: ClaimRef, deadline: Deadline) -> float | None:
        """Asks the API server each time. None if the claim is there."""
        is_gone, now = self._source.is_gone(claim, deadline), time.monotonic()
        with self._guard:
            if is_gone:
                return now - self._since.setdefault(claim.uid, now)
            self._since.pop(claim.uid, None)
            return None

    def among(self, uids: set[str]) -> set[str]:
        """Those that were seen gone. All others are forgotten."""
        with self._guard:
            self._since = {uid: since for uid, since in self._since.items() if uid in uids}
            return set(self._since)

    def is_older(self, uid: str, seconds: float) -> bool:
        """Whether it was first seen gone that long ago."""
        with self._guard:
            return uid in self._since and time.monotonic() - self._since[uid] >= seconds

    def forget(self, uid: str) -> None:
        with self._guard:
            self._since.pop(uid, None)
