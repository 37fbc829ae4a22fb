"""The one mechanism by which a claim changes the node.

A step is a value that is recorded before it is applied. `apply` and `undo` may each run any
number of times, and after a crash at any point of either. They look at the node, not at what an
earlier run did. So prepare, repeat, rollback, unprepare and recovery need no code of their own.
"""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import msgspec

from gpu_cdi.roots import Roots
from gpu_dra.background import side_by_side
from gpu_dra.deadline import Deadline
from gpu_dra.devices.checks import Checks
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.hardware import GoneError, Hardware
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.journal import Change, Journal
from gpu_dra.devices.shares import Shares
from gpu_dra.devices.vfio.kernel import Kernel
from gpu_dra.errors import PluginError
from gpu_dra.locks import Locks


@dataclasses.dataclass(frozen=True)
class Site:
    """The settings that a plan depends on."""

    cdi_root: str
    mps_root: str
    boot_id: str
    metadata_root: str
    shares: Shares | None = None
    has_metadata: bool = False


@dataclasses.dataclass(frozen=True)
class Node:
    """What steps act on."""

    name: str
    inventory: Inventory
    checks: Checks
    hardware: Hardware
    journal: Journal
    site: Site
    roots: Roots
    driver_spec: DriverSpec
    locks: Locks
    kernel: Kernel
    delete_deployment: Callable[[str, Deadline], None]


class Step(msgspec.Struct, frozen=True, tag_field="kind"):
    claim_uid: str

    @abc.abstractmethod
    def apply(self, node: Node, deadline: Deadline) -> None: ...

    @abc.abstractmethod
    def undo(self, node: Node, deadline: Deadline) -> None:
        """Raise if anything remains. The claim, the GPU and the API server may all be gone."""

    def sharing_of(self, device: str, gpu_uuid: str) -> str | None:
        """For people: how this step has the device shared."""
        return None


class FileStep(Step, frozen=True):
    """It replaces an earlier step's file in one go, as a container may be restarting."""

    @property
    @abc.abstractmethod
    def file(self) -> str: ...


class GpuStep(Step, frozen=True):
    """A change to a GPU that several claims may need. The last of them reverts it."""

    gpu_uuid: str

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """Steps with the same key make the same change. It is part of a file's name."""

    @abc.abstractmethod
    def revert(self, memo: str, node: Node, deadline: Deadline) -> None: ...

    def undo(self, node: Node, deadline: Deadline) -> None:
        if (change := self.change(node)) and change.claim_uids == {self.claim_uid}:
            with contextlib.suppress(GoneError):
                self.revert(change.memo, node, deadline)
        node.journal.leave(self.gpu_uuid, self.key, self.claim_uid)

    def is_in_use(self, node: Node) -> bool | None:
        """For a step that takes its GPU out of NVML's sight. None leaves the question to NVML."""
        return None

    def change(self, node: Node) -> Change | None:
        return node.journal.change(self.gpu_uuid, self.key)

    def enter(self, node: Node, memo: str) -> None:
        """Put the change into the journal, with this claim among those that need it."""
        node.journal.enter(self.gpu_uuid, self.key, memo, self.claim_uid, self)


class Setting(GpuStep, frozen=True):
    """A GPU's setting, which gets its earlier value back."""

    default: ClassVar[str]
    """For when the earlier value is not known."""
    value: str

    @abc.abstractmethod
    def read(self, node: Node, deadline: Deadline) -> str: ...

    @abc.abstractmethod
    def write(self, value: str, node: Node, deadline: Deadline) -> None: ...

    def apply(self, node: Node, deadline: Deadline) -> None:
        now, change = self.read(node, deadline), self.change(node)
        self.enter(node, change.memo if change else now)
        if now != self.value:
            self.write(self.value, node, deadline)

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        # It is read first, so that a GPU that refused the change does not also refuse the rollback.
        earlier, now = memo or self.default, None
        with contextlib.suppress(*() if memo else (PluginError,)):  # It may never have been read.
            now = self.read(node, deadline)
        if now != earlier:
            self.write(earlier, node, deadline)


def in_stages(steps: Sequence[Step], act: Callable[[Step], None]) -> None:
    """One kind after another, and within a kind the GPUs side by side."""

    def in_turn(some: list[Step]) -> None:
        for step in some:
            act(step)

    for _, same_kind in itertools.groupby(steps, type):
        by_gpu: dict[str, list[Step]] = {}
        for step in same_kind:
            by_gpu.setdefault(step.gpu_uuid if isinstance(step, GpuStep) else "", []).append(step)
        side_by_side(in_turn, list(by_gpu.values()))
