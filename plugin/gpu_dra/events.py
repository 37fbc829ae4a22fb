"""News for the node's Kubernetes events. Telling it never blocks and never fails."""

import contextlib
import dataclasses
import queue
from typing import Literal

# More would be a storm, which the log has in full.
_BACKLOG = 100


@dataclasses.dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


class Events:
    def __init__(self) -> None:
        self.unsent = queue.Queue[Event](_BACKLOG)

    def normal(self, reason: str, message: str) -> None:
        self._add(Event("Normal", reason, message))

    def warning(self, reason: str, message: str) -> None:
        self._add(Event("Warning", reason, message))

    def _add(self, event: Event) -> None:
        with contextlib.suppress(queue.Full):
            self.unsent.put_nowait(event)
