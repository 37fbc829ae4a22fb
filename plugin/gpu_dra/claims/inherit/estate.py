"""Works out what the Go plugin made for one claim, as the steps that would have made it."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

from gpu_dra.claims import config, demand, precedence
from gpu_dra.claims.claim import ClaimRef, Result
from gpu_dra.claims.demand import Need
from gpu_dra.claims.features import time_slice
from gpu_dra.claims.features.mig import EnableMig, MakeInstance
from gpu_dra.claims.features.passthrough import BindVfio
from gpu_dra.claims.inherit import plan
from gpu_dra.claims.inherit.checkpoint import Entry
from gpu_dra.claims.inherit.steps import MpsDeployment
from gpu_dra.claims.part import NO_TERMS, Part, Share
from gpu_dra.claims.record import FORMAT_VERSION, Record, RecordedStep, in_order
from gpu_dra.devices import compute_mode, layout
from gpu_dra.devices.allocatable import gpu_name, type_of
from gpu_dra.devices.compute_mode import SetComputeMode
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.vfio import function
from gpu_dra.errors import PluginError

_PLACE = re.compile(r"-mig-.*-(\d+)-(\d+)")


@dataclasses.dataclass(frozen=True)
class Estate:
    claim: ClaimRef
    entry: Entry
    snapshot: Snapshot
    """It fills in what the checkpoint lacks. Without a working driver it has no GPUs."""
    daemons: Sequence[MpsDeployment]
    had_dynamic_mig: bool
    slots: Sequence[str]
    """The addresses of the GPUs on the bus, in the order in which VFIO devices are numbered."""

    def record(self, *other_steps: RecordedStep) -> Record:
        results = [
            result for result in self.entry.allocation.results if self._gpu_uuid(result.device)
        ]
        uuids = {result.device: self._gpu_uuid(result.device) for result in results}
        owned = [result for result in results if not result.admin_access]
        parts = [_part(r.device, uuids[r.device], self.snapshot, self._share(r)) for r in owned]
        steps = [step for result in owned for step in self._need(result).steps]
        steps += (step for one in parts for step in self._partitioning(one))
        steps += (
            BindVfio(self.claim.uid, one.gpu_uuid, address)
            for one in parts
            for address in self.slots
            if one.gpu_uuid == function.uuid_of(address)
        )
        return Record(
            FORMAT_VERSION,
            self.claim,
            tuple(dict.fromkeys(one.gpu_uuid for one in parts)),
            () if self.entry.is_guess else plan.grants(self.claim.uid, results, uuids),
            in_order([*steps, *self.daemons, *other_steps]),
            tuple(one for one in parts if one.size or one.share or self.entry.is_guess),
            self.entry.allocation.pods,
        )

    def memo(self, step: MakeInstance) -> str:
        """What tells the Go plugin's instance from a later one at its place."""
        if known := self.entry.instances.get(step.device):
            return f"{known.id} {known.uuid if known.uuid.startswith('MIG-') else layout.ANY_UUID}"
        gpu = self.snapshot.gpus.get(gpu_name(step.device))
        for instance in (*gpu.layout.foreign, *gpu.layout.own) if gpu else ():
            if (instance.profile_id, instance.start) == (step.profile_id, step.start):
                return layout.identity(instance)
        return layout.NOT_MADE

    def _gpu_uuid(self, device: str) -> str:
        """Only a finished prepare has stored it."""
        uuids = {f"{function.PREFIX}{n}": function.uuid_of(at) for n, at in enumerate(self.slots)}
        uuids |= self.snapshot.uuids
        return self.entry.gpu_uuids.get(device) or uuids.get(gpu_name(device), "")

    def _share(self, result: Result) -> Share | None:
        terms = self._need(result).terms or NO_TERMS
        return Share(demand.amounts(result), {}, terms) if result.share_id else None

    def _need(self, result: Result) -> Need:
        uid, uuid, wish = self.claim.uid, self._gpu_uuid(result.device), self._sharing(result)
        if type_of(result.device) != "gpu":
            return Need(result)
        in_group = any(result.device in daemon.devices for daemon in self.daemons)
        if in_group or (
            self.daemons and (self.entry.is_guess or (wish and wish.strategy == "MPS"))
        ):
            return Need(result, (SetComputeMode(uid, uuid, compute_mode.EXCLUSIVE),), terms="MPS")
        # A prepare that did not finish may have failed because the GPU has no time slice.
        if self.entry.is_complete and isinstance(wish, config.GpuSharing) and wish.interval:
            return time_slice.need(uid, result, uuid, wish.interval)
        groups = (group for group in self.entry.groups if group.config_state.time_slice)
        if any(result.device in group.names for group in groups):
            return time_slice.need(uid, result, uuid, "Default")
        return Need(result)

    def _sharing(self, result: Result) -> config.MigSharing | None:
        with contextlib.suppress(PluginError):
            if entry := precedence.winner(precedence.decode_all(self.entry.allocation), result):
                return config.sharing_of(entry.config)
        return None

    def _partitioning(self, one: Part) -> Iterator[RecordedStep]:
        # Static and dynamic ones look alike, unless the creation stored the parent's UUID.
        known = self.entry.instances.get(one.device)
        is_dynamic = self.had_dynamic_mig or (known and known.uuid == known.gpu_uuid)
        if is_dynamic and (place := _PLACE.search(one.device)):
            uid, gpu = self.claim.uid, self.snapshot.gpus.get(gpu_name(one.device))
            if gpu is None or layout.can_switch_mode(gpu.architecture):
                yield EnableMig(uid, one.gpu_uuid)
            yield MakeInstance(uid, one.gpu_uuid, one.device, int(place[1]), one.start, one.size)


def _part(device: str, gpu_uuid: str, snapshot: Snapshot, share: Share | None) -> Part:
    if (place := _PLACE.search(device)) is None:
        return Part(gpu_uuid, device, share=share)
    # If its size is unknown, its first slice will do: the GPU itself refuses any overlap.
    found = snapshot.devices.get(device)
    size = len(found.slices) if found and found.slices else 1
    return Part(gpu_uuid, device, int(place[2]), size, share)
