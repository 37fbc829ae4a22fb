"""Wires together the parts that need no socket and no API server."""

import functools
import time
from collections.abc import Callable

from gpu_dra import log
from gpu_dra.boot import Boot
from gpu_dra.claims.departures import ClaimSource, Departures
from gpu_dra.claims.holders import Holders
from gpu_dra.claims.inherit import checkpoint
from gpu_dra.claims.inherit.takeover import Takeover
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.claims.recall import Recall
from gpu_dra.claims.sweep import Sweep
from gpu_dra.cli import gates
from gpu_dra.cli.settings import Settings
from gpu_dra.deadline import Deadline
from gpu_dra.devices import hook, offer
from gpu_dra.devices.checks import Checks
from gpu_dra.devices.device_plugin import DevicePlugin
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.hardware import Hardware
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.journal import Journal
from gpu_dra.devices.scan import lane
from gpu_dra.devices.scan.health_store import HealthStore
from gpu_dra.devices.scan.monitor import Monitor, Policy
from gpu_dra.devices.scan.reading import Reading, Scope
from gpu_dra.devices.scan.session import Session
from gpu_dra.devices.scan.survey import Surveyor
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import Node, Site
from gpu_dra.events import Events
from gpu_dra.locks import Locks
from gpu_dra.mps import health as mps


class Core:
    def __init__(
        self,
        settings: Settings,
        source: ClaimSource,
        examine: Callable[[Scope, int], Reading],
        delete_deployment: Callable[[str, Deadline], None],
    ) -> None:
        machine, folder = settings.machine, settings.plugin_folder
        roots, cdi_root = machine.roots, str(settings.cdi_root)
        boot = Boot.current(folder, roots.host)
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        boot.adopt(machine.identity)
        self.locks, self.events = Locks(folder), Events()

        self.health = HealthStore(boot.folder, self.locks, self.events)
        ledger, journal = Ledger(boot.folder), Journal(str(boot.folder))
        scope = Scope(
            str(roots.host),
            journal,
            settings.exclude_gpus,
            dynamic_mig=gates.DYNAMIC_MIG in settings.feature_gates,
            passthrough=gates.PASSTHROUGH in settings.feature_gates,
        )
        self.inventory = Inventory()
        self.session = Session(roots, machine.load_library, brisk=scope.passthrough)
        surveyor = Surveyor(self.session, functools.partial(examine, scope), scope)

        def troubles() -> dict[str, str]:
            return {**mps.troubles(settings.mps_folder, boot.id), **self.sweep.drift.troubles}

        policy = Policy(scope, settings.additional_xids_to_ignore, ledger.is_held, troubles)
        self.monitor = Monitor(self.inventory, self.session, surveyor, self.health, policy)

        hook_path = str(settings.hook_path) if settings.hook_path else None
        self.driver_spec = DriverSpec(cdi_root, roots, hook_path, self.locks)
        self._device_plugin = rival = DevicePlugin(settings.kubelet_roots)
        hardware = Hardware(self.inventory, self.session, surveyor)
        checks = Checks(self.inventory, self.session, hardware, self.health, journal, rival)
        site = Site(
            cdi_root,
            str(settings.mps_folder),
            boot.id,
            f"{boot.folder}/metadata",
            settings.consumable_shares,
            has_metadata=gates.METADATA in settings.feature_gates,
        )
        node = Node(
            settings.node_name,
            self.inventory,
            checks,
            hardware,
            journal,
            site,
            roots,
            self.driver_spec,
            self.locks,
            machine.kernel,
            delete_deployment,
        )
        kubelet, file = KubeletState(settings.kubelet_roots), folder / checkpoint.NAME
        self._takeover = Takeover(
            node, ledger, self.locks, kubelet, self.events, file, settings.inherit_dynamic_mig
        )
        recall = Recall(ledger, journal, site, self.events, self._takeover.adopt)
        holders = Holders(ledger, allows_shares=site.shares is not None)
        self.lifecycle = Lifecycle(
            node, ledger, holders, recall, self.locks, source, Departures(source)
        )

        self.sweep = Sweep(self.lifecycle, boot, kubelet, self.events)
        self._terms = offer.Terms(settings.evict_on_fault, site.shares)
        self._settings = settings
        self._announced: dict[str, str] = {}

    def offer(self, kept: offer.Kept) -> offer.Offer | None:
        snapshot, holders = self.inventory.snapshot, self.lifecycle.holders
        return offer.offer(snapshot, self._terms, kept, holders, self.taken(snapshot))

    def taken(self, snapshot: Snapshot | None = None) -> dict[str, str]:
        return self._device_plugin.taken((snapshot or self.inventory.snapshot).gpus.values())

    def recover(self) -> None:
        settings = self._settings
        source, target = settings.nvidia_cdi_hook_source, settings.hook_path
        if source and target and not settings.nvidia_cdi_hook_path:
            hook.install(source, target, self.locks)
        self.health.remove_temporary_files()
        self._takeover.run(self._scan_all)
        self.sweep.recover()

    def scan(self) -> None:
        self.monitor.scan()
        self.driver_spec.follow(self.inventory.snapshot)

    def look_for_device_plugin(self) -> None:
        """One thread calls it."""
        before, self._announced = self._announced, self.taken()
        for reason in set(self._announced.values()) - set(before.values()):
            names = ",".join(sorted(name for name, why in self._announced.items() if why == reason))
            log.error("GPUs are not offered", devices=names, reason=reason)
            self.events.warning("RivalPlugin", f"{names} not offered: {reason}")
        if freed := sorted(before.keys() - self._announced.keys()):
            log.info("the device plugin no longer has these GPUs", devices=",".join(freed))
        if before != self._announced:
            self.inventory.wake_listeners()

    def _scan_all(self) -> None:
        """While no other thread scans."""
        end = time.monotonic() + lane.HANG_SECONDS
        self.inventory.want_scan()
        self.scan()
        while self.inventory.snapshot.is_pending and time.monotonic() < end:
            self.scan()
