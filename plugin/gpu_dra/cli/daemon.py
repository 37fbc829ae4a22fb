"""Wires the plugin together and runs it."""

import ctypes
import faulthandler
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from gpu_cdi.folder import SpecFolder
from gpu_cdi.roots import Root, Roots
from gpu_dra import DRIVER_NAME, errors, log
from gpu_dra.background import Background
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.lifecycle import SWEEP_SECONDS, Lifecycle
from gpu_dra.cli.run import Settings
from gpu_dra.cluster.api import Api
from gpu_dra.cluster.claims import ClaimReader
from gpu_dra.cluster.publisher import Publisher
from gpu_dra.cluster.watch import SliceWatch
from gpu_dra.devices import offer
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.step import Node
from gpu_dra.errors import PluginError
from gpu_dra.kubelet import dra, registration
from gpu_dra.kubelet.sockets import Sockets
from gpu_dra.locks import Locks

_DEBUG_VERBOSITY = 5
# Between two rounds of a loop that talks to the API server, whatever the server does.
_API_PAUSE_SECONDS = 0.1


def run(settings: Settings) -> None:
    log.configure(
        as_json=settings.logging_format == "json", verbose=settings.verbosity >= _DEBUG_VERBOSITY
    )
    background = Background()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: background.stop())
    faulthandler.register(signal.SIGUSR2)
    try:
        status = _serve(settings, background)
    except errors.EXPECTED as error:
        log.error("cannot start", error=errors.explain(error))
        sys.exit(1)
    log.info("stopped")
    sys.exit(status)


def _serve(settings: Settings, background: Background) -> int:
    folder = settings.kubelet_plugins_directory_path / DRIVER_NAME
    sockets = Sockets.under(settings.kubelet_registrar_directory_path, folder, settings.pod_uid)
    sockets.check_free()
    roots, load_library = _hardware(settings)
    boot_id = _boot_id(roots)
    api = Api(settings.kubeconfig)

    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    locks = Locks(folder / "locks")
    specs = SpecFolder(settings.cdi_root)
    inventory = Inventory(roots, load_library, settings.exclude_gpus)
    hook = str(settings.nvidia_cdi_hook_path) if settings.nvidia_cdi_hook_path else None
    node = Node(settings.node_name, inventory, specs, DriverSpec(specs, roots, hook, locks))
    lifecycle = Lifecycle(node, Ledger(folder / "state", boot_id), locks, ClaimReader(api).fetch)
    publisher = Publisher(api, node.name, lambda: offer.devices(inventory.snapshot))
    watch = SliceWatch(api, node.name, publisher.wake)

    def scan() -> None:
        changed = inventory.scan()
        node.driver_spec.follow(inventory.snapshot)
        if changed:
            publisher.wake()
        inventory.await_next_scan()

    # The kubelet dials the DRA socket as soon as it sees the other.
    with dra.serve(sockets, lifecycle, node.name), registration.serve(sockets):
        log.info("serving", node=node.name, socket=sockets.dra, driver_root=roots.driver.path)
        background.repeat("scan", scan)
        background.repeat(
            "publish", lambda: publisher.turn(background.stopping), _API_PAUSE_SECONDS
        )
        background.repeat("watch", lambda: watch.turn(background.stopping), _API_PAUSE_SECONDS)
        background.repeat("sweep", lifecycle.sweep, SWEEP_SECONDS)
        return background.wait()


def _hardware(settings: Settings) -> tuple[Roots, Callable[[str], object]]:
    """Where the node's files are, and how NVML is loaded. A mock node differs in nothing else."""
    if settings.mock:
        from gpu_dra.mock import MockNode

        node = MockNode(settings.mock)
        return Roots(
            Root(node.driver_root, node.driver_root), node.folder
        ), lambda _: node.library()
    on_host = settings.nvidia_driver_root
    driver = Root(settings.container_driver_root or on_host, on_host)
    return Roots(driver, settings.host_root), ctypes.CDLL


def _boot_id(roots: Roots) -> str:
    file = Path(roots.host, "proc/sys/kernel/random/boot_id")
    if not file.exists():
        raise PluginError(f"{file} is missing; set HOST_ROOT to where the host's proc is mounted")
    return file.read_text().strip()
