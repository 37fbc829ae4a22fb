"""Wires together the parts that need no socket and no API server."""

from collections.abc import Callable
from pathlib import Path

from gpu_dra.boot import Boot
from gpu_dra.claims.departures import ClaimSource, Departures
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.claims.recall import Recall
from gpu_dra.claims.sweep import Sweep
from gpu_dra.claims.witnesses import Witnesses
from gpu_dra.cli.settings import Settings
from gpu_dra.devices.checks import Checks
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.health_store import HealthStore
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.monitor import Monitor, Policy
from gpu_dra.devices.reading import Reading
from gpu_dra.devices.session import Session
from gpu_dra.devices.step import Node
from gpu_dra.devices.survey import Surveyor
from gpu_dra.events import Events
from gpu_dra.locks import Locks


class Core:
    def __init__(
        self, settings: Settings, source: ClaimSource, examine: Callable[[int], Reading]
    ) -> None:
        machine, folder = settings.machine, settings.plugin_folder
        roots, cdi_root = machine.roots, str(settings.cdi_root)
        boot = Boot.current(folder, roots.host)
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        boot.adopt(machine.identity)
        self.locks, self.events = Locks(folder), Events()

        self.inventory, self.session = Inventory(), Session(roots, machine.load_library)
        self.health = HealthStore(boot.folder, self.locks, self.events)
        surveyor = Surveyor(self.session, examine, roots.host, settings.exclude_gpus)
        policy = Policy(roots.host, settings.exclude_gpus, settings.additional_xids_to_ignore)
        self.monitor = Monitor(self.inventory, self.session, surveyor, self.health, policy)

        hook = str(settings.nvidia_cdi_hook_path) if settings.nvidia_cdi_hook_path else None
        self.driver_spec = DriverSpec(cdi_root, roots, hook, self.locks)
        checks = Checks(self.inventory, self.session, surveyor, self.health)
        node = Node(settings.node_name, self.inventory, checks, cdi_root, self.driver_spec)
        ledger = Ledger(boot.folder)
        recall = Recall(ledger, cdi_root, self.events)
        self.lifecycle = Lifecycle(node, ledger, recall, self.locks, source, Departures(source))

        kubelet_root = settings.kubelet_plugins_directory_path.parent
        places = (kubelet_root, Path(f"{roots.host}/{kubelet_root}"))
        self.sweep = Sweep(self.lifecycle, boot, Witnesses(places, folder), self.events)

    def recover(self) -> None:
        self.health.remove_temporary_files()
        self.sweep.recover()

    def scan(self) -> None:
        self.monitor.scan()
        self.driver_spec.follow(self.inventory.snapshot)
