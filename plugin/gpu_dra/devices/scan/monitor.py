"""Turns scans and NVML's events into each GPU's health, and into the inventory's snapshots."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpu_dra import errors, log, nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices import pci, xids
from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.devices.health import Fault, now
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.scan import changes, lane, topology, vfio
from gpu_dra.devices.scan.health_store import HealthStore
from gpu_dra.devices.scan.reading import Answered, Failed, Reading, Scope
from gpu_dra.devices.scan.session import Session
from gpu_dra.devices.scan.survey import Surveyor
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.errors import PassingError, PluginError

_AFTER_XID_SECONDS = 0.5
# The question may queue behind a teardown, which takes a second or two.
_INSTANCE_SECONDS = 3.0
_EVENT_ERROR_PAUSE_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Policy:
    scope: Scope
    ignored_xids: frozenset[int]
    is_held: Callable[[str], bool]
    """Whether any claim has some of the GPU with this UUID."""
    troubles: Callable[[], Mapping[str, str]]
    """By device name, what is wrong with things that were set up for a claim."""


class Monitor:
    """One thread repeats `scan`, and another `hear_event`."""

    def __init__(
        self,
        inventory: Inventory,
        session: Session,
        surveyor: Surveyor,
        store: HealthStore,
        policy: Policy,
    ) -> None:
        self._inventory = inventory
        self._session = session
        self._surveyor = surveyor
        self._links = topology.Links(session)
        self._store = store
        self._policy = policy
        self._host_root = Path(policy.scope.host_root)
        self._snapshot_guard = threading.Lock()
        self._roster = store.roster().without(policy.scope.excluded)
        """Only the scan replaces it."""
        self._lent: Mapping[int, str] = {}
        """By index, the addresses of the session's GPUs that are on their way to or from VFIO."""
        self._events_work = True
        self._troubles: Mapping[str, str] = {}
        """Replaced whole, by the thread that hears events."""
        self._last_xid: dict[str, int] = {}

    def scan(self) -> None:
        with self._inventory.scanning(_scan_interval(self._inventory.snapshot)) as is_awaited:
            before = self._roster
            try:
                scanned, spared = self._survey(thorough=is_awaited)
                if spared - self._to_spare():
                    # A GPU that has recovered is watched again before it is offered again.
                    scanned, spared = self._survey(thorough=False)
                if self._to_spare() != spared:
                    self._inventory.want_scan()
            except errors.EXPECTED as error:
                advice = "install the NVIDIA driver, or set NVIDIA_DRIVER_ROOT to where it is"
                scanned = Snapshot(problem=f"NVML does not work: {error}; {advice}")
            self._roster = replace(self._roster, problem=scanned.problem)
            if self._policy.scope.passthrough:
                self._roster = vfio.with_functions(self._roster, self._policy.scope)
            roster = self._roster
            scanned = dataclasses.replace(
                scanned,
                vanished=roster.vanished,
                functions=roster.functions,
                away=tuple(gpu for gpu in roster.away if gpu.pci_address in roster.lent),
                left=(*(g for g in roster.away if g.pci_address not in roster.lent), *roster.left),
            )
            if self._roster != before:
                self._store.save_roster(self._roster)
            self._publish(scanned)

    def hear_event(self) -> None:
        # The scan's thread cannot tell that it hangs, so this one looks.
        if self._session.stalled_seconds() > lane.HANG_SECONDS:
            self._publish(Snapshot(problem=f"{lane.hang_message()}; check the node's driver"))
        with contextlib.suppress(OSError):
            if (troubles := self._policy.troubles()) != self._troubles:
                self._troubles = troubles
                self._publish(None)
        try:
            event = self._session.next_event()
        except PluginError:
            # NVML does not say which GPU is lost, and keeps failing until the scan has spared it.
            if self._events_work:
                self._inventory.want_scan()
            self._events_work = False
            time.sleep(_EVENT_ERROR_PAUSE_SECONDS)
            return
        self._events_work = True
        if event:
            self._take_event(event)

    def _survey(self, *, thorough: bool) -> tuple[Snapshot, frozenset[int]]:
        """Also gives the indices that it spared."""
        before, deadline = self._roster, Deadline.after(lane.HANG_SECONDS)
        while True:
            on_bus = pci.bound_gpus(self._host_root)
            versions, count, spared = Deadline.after(lane.HANG_SECONDS).retry(self._open)
            thorough = thorough or self._roster.bound != before.bound
            readings = self._surveyor.survey(count, spared, {*self._lent}, thorough=thorough)
            # Else a GPU that has left meanwhile would be taken for a lost one.
            if pci.bound_gpus(self._host_root) == on_bus or not deadline.remaining():
                break
            thorough = True
        if tuple(on_bus) != self._roster.bound or self._session.is_outdated:
            self._inventory.want_scan(urgent=False)  # Calls have kept the old session open.
        if any(map(self._shows_new_fault, readings)):
            time.sleep(_AFTER_XID_SECONDS)  # An XID that names or excuses it may be on its way.
        gpus = [r.gpu for r in readings if isinstance(r, Answered) and r.gpu.index not in spared]
        self._roster = roster = self._roster.after(readings, self._links.newly_found(gpus))
        for entry, found in zip(roster.entries, readings, strict=True):
            if isinstance(entry, Gpu) and isinstance(found, Answered | Failed):
                self._judge(entry, found)
        dynamic = self._policy.scope.dynamic_mig
        return Snapshot(versions, None, roster.entries, dynamic_mig=dynamic), spared

    def _open(self) -> tuple[nvml.Versions, int, frozenset[int]]:
        """Have a session that is numbered like the roster. Also gives the indices it spares."""
        before, scope = self._roster, self._policy.scope
        lent = vfio.lent(
            {*before.addresses, *before.known, *pci.bound_gpus(self._host_root)}, scope
        )
        if {*self._lent.values()} - lent:
            self._session.is_outdated = True  # It may have gone and come back between two scans.
        bound = self._session.numbering(self._take_event)
        # That can take a second, and one that left meanwhile would seem to have vanished.
        lent |= vfio.lent({*before.addresses} - {*bound}, scope)
        if self._session.is_outdated:  # Calls keep it open, and it must not be asked about those.
            lent |= {*self._lent.values()}
        # Twice, for those that have just left the driver and for those that have just come back.
        self._roster = before.lending(lent).on(bound).lending(lent)
        if self._roster.bound != before.bound:
            self._surveyor.forget()
        self._lent = {i: at for i, at in enumerate(self._roster.addresses) if at and at in lent}
        spared = self._to_spare()
        versions, count = self._session.ensure(spared, self._take_event)
        if self._session.numbered_as != bound:
            raise PassingError("a GPU came or went while NVML was opened")
        return versions, count, spared

    def _shows_new_fault(self, found: Reading | None) -> bool:
        if not isinstance(found, Answered):
            return False
        health = self._store.read(found.gpu.uuid).health
        return not health.gpu_wide_fault and bool(health.after_vitals(found.vitals).gpu_wide_fault)

    def _take_event(self, event: nvml.Event[Gpu]) -> None:
        gpu = event.source
        if gpu is None or (xid := event.xid) is None:
            self._inventory.want_scan(urgent=not event.is_layout_change)
            return
        gpu = self._as_named(gpu)
        if self._last_xid.get(gpu.uuid) != xid:  # An application can raise thousands.
            self._last_xid[gpu.uuid] = xid
            log.warning(
                "a GPU raised an XID", device=gpu.name, uuid=gpu.uuid, xid=xids.describe(xid)
            )
        is_harmless = xids.severity(xid) is xids.Severity.HARMLESS
        slices = None if is_harmless else self._slices_of(gpu, event.instance)
        self._store.update(gpu, lambda h: h.after_xid(xid, self._policy.ignored_xids, slices))
        if is_harmless:
            return
        # A reset shows as a change from this reading, so it comes before anyone hears of the fault.
        with contextlib.suppress(PluginError):
            deadline = Deadline.after(_AFTER_XID_SECONDS)
            found = self._surveyor.call(gpu.index, lambda: self._surveyor.read(gpu.index), deadline)
            if isinstance(found, Answered) or (isinstance(found, Failed) and found.lost):
                self._judge(gpu, found)
        self._publish(None)
        self._inventory.want_scan()

    def _slices_of(self, gpu: Gpu, instance: int | None) -> range | None:
        """None stands for the whole GPU, which is also the safe answer if NVML does not tell."""
        if instance is not None:
            with contextlib.suppress(PluginError):
                return self._surveyor.call(
                    gpu.index,
                    lambda: nvml.Handle(gpu.index).mig.slices_of(instance),
                    Deadline.after(_INSTANCE_SECONDS),
                )
        return None

    def _judge(self, gpu: Gpu, found: Answered | Failed) -> None:
        if isinstance(found, Answered):
            named = self._as_named(found.gpu)
            self._store.update(named, lambda h: h.after_vitals(found.vitals), found.began_at)
        else:
            self._store.update(gpu, lambda h: h.after_failure(found.cause, lost=found.lost))

    def _as_named(self, gpu: Gpu) -> Gpu:
        return replace(gpu, kept_name=self._roster.kept_names.get(gpu.uuid))

    def _to_spare(self) -> frozenset[int]:
        """Those that are passed through, and those that an operator may want to reset."""
        return frozenset(self._lent).union(
            index
            for index, entry in enumerate(self._roster.entries)
            if (isinstance(entry, Gpu) and self._awaits_reset(entry))
            or (isinstance(entry, Withheld) and not (entry.uuid or entry.pending))
        )

    def _awaits_reset(self, gpu: Gpu) -> bool:
        """While claims use a GPU's sound partitions, its XIDs matter more than its reset."""
        health = self._store.read(gpu.uuid).health
        return bool(health.gpu_wide_fault or (health.fault and not self._policy.is_held(gpu.uuid)))

    def _publish(self, scanned: Snapshot | None) -> None:
        """Add the faults to a scan's result, or with None bring those of the last up to date."""
        with self._snapshot_guard:
            before = self._inventory.snapshot
            if scanned is None and not before.found:
                return
            scanned = scanned or before
            health = {name: self._store.read(g.uuid).health for name, g in scanned.gpus.items()}
            sick = {name: fault for name, state in health.items() if (fault := state.fault)}
            others = {
                # Each keeps its first time, which its taint carries.
                name: Fault(
                    text, None, False, before.faults[name].since if name in before.faults else now()
                )
                for name, text in self._troubles.items()
            }
            faults = (others | sick) | {
                name: fault
                for name, device in scanned.devices.items()
                if device.gpu.name in sick
                and (fault := health[device.gpu.name].fault_in(device.slices))
            }
            for found in scanned.functions:
                if (gpu := scanned.gpu_of(found)) and (fault := self._fault_of(gpu)):
                    faults[found.name] = fault
            after = dataclasses.replace(scanned, faults=faults)
            if after != before:
                met = {*self._roster.slots, *self._roster.uuid_at.values()}
                changes.log_between(before, after, self._policy.scope.excluded - met)
                self._inventory.replace(after)

    def _fault_of(self, gpu: Gpu) -> Fault | None:
        return self._store.read(gpu.uuid).health.fault


def _scan_interval(snapshot: Snapshot) -> float:
    """Long while all is well, since NVML then tells of trouble by an event."""
    if snapshot.is_pending:
        return 0.5
    return 5.0 if snapshot.problem or snapshot.faults else 10.0
