"""The one mechanism by which a claim changes the node.

A step is a value that is recorded before it is applied. `apply` and `undo` may each run any
number of times, and after a crash at any point of either. They look at the node, not at what an
earlier run did. So prepare, repeat, rollback, unprepare and recovery need no code of their own.
"""

import dataclasses
from typing import Protocol

from gpu_dra.deadline import Deadline
from gpu_dra.devices.checks import Checks
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.inventory import Inventory


@dataclasses.dataclass(frozen=True)
class Node:
    """What steps act on."""

    name: str
    inventory: Inventory
    checks: Checks
    cdi_root: str
    driver_spec: DriverSpec


class Step(Protocol):
    def apply(self, node: Node, deadline: Deadline) -> None: ...

    def undo(self, node: Node, deadline: Deadline) -> None:
        """Raise if anything remains. The claim, the GPU and the API server may all be gone."""
