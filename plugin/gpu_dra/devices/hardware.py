"""The way by which steps reach a GPU, also a faulty one: what they made on it must still go."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpu_dra import nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.layout import overlap
from gpu_dra.devices.scan.session import RenewingError, Session
from gpu_dra.devices.scan.survey import Surveyor
from gpu_dra.errors import PassingError, PluginError

T = TypeVar("T")

_RENEWAL_SECONDS = 0.02


class GoneError(PluginError):
    """The GPU has left the bus, and with it all that was made on it."""


class LostError(PluginError):
    pass


@dataclasses.dataclass(frozen=True)
class Hardware:
    inventory: Inventory
    session: Session
    surveyor: Surveyor

    def call(self, uuid: str, work: Callable[[nvml.Handle], T], deadline: Deadline) -> T:
        """Run `work` in the GPU's lane. It may go on there after a timeout."""
        # Each rebind of any GPU renews the session, and that must not roll other claims back.
        while True:
            try:
                return self._call_once(uuid, work, deadline)
            except RenewingError:
                if deadline.remaining() <= 2 * _RENEWAL_SECONDS:
                    raise
            time.sleep(_RENEWAL_SECONDS)

    def _call_once(self, uuid: str, work: Callable[[nvml.Handle], T], deadline: Deadline) -> T:
        def on_this_gpu() -> T:
            if (handle := _handle_at(index)) is None or handle.uuid() != uuid:
                self.inventory.want_scan()
                raise RenewingError(f"NVML has renumbered {uuid}")
            return work(handle)

        index = self._index(uuid, deadline)
        try:
            return self.surveyor.call(index, on_this_gpu, deadline)
        except nvml.NvmlError as error:
            if error.code == "GPU_IS_LOST":
                raise LostError(f"{uuid} is lost ({error}); reset it, or reboot") from error
            raise
        finally:
            if self.session.is_spared(index):
                self.inventory.want_scan()  # Which closes it again.

    def may_be_in_use(self, uuid: str, parts: Sequence[range | None], deadline: Deadline) -> bool:
        """Whether processes run in any of these memory slices. True also if NVML cannot tell."""

        def look(handle: nvml.Handle) -> bool:
            ids = handle.busy_instances()
            busy = [None if number is None else handle.mig.slices_of(number) for number in ids]
            return any(overlap(one, other) for one in busy for other in parts)

        try:
            return self.call(uuid, look, deadline)
        except PluginError as error:
            return not isinstance(error, GoneError)

    def _index(self, uuid: str, deadline: Deadline) -> int:
        snapshot = self.inventory.snapshot
        if uuid not in snapshot.uuids.values():
            snapshot = self.inventory.fresh(deadline)
        uuids = [entry.uuid for entry in snapshot.found]
        if uuid in uuids:
            return uuids.index(uuid)
        if snapshot.problem or None in uuids:
            kind = PassingError if snapshot.is_pending else PluginError
            raise kind(f"cannot reach {uuid}: {snapshot.problem or 'NVML does not list it'}")
        raise GoneError(f"{uuid} is no longer on the bus")


def _handle_at(index: int) -> nvml.Handle | None:
    try:
        return nvml.Handle(index)
    except nvml.NvmlError as error:
        if error.code == "INVALID_ARGUMENT":  # The session has fewer GPUs than the last scan.
            return None
        raise
