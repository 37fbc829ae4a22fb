"""Runs the plugin: its servers and its background threads."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial

from gpu_dra import log
from gpu_dra.background import Background
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.sweep import SWEEP_SECONDS
from gpu_dra.cli import examine
from gpu_dra.cli.core import Core
from gpu_dra.cli.settings import Settings
from gpu_dra.cli.standby import Standby
from gpu_dra.cluster import deployments, node_events
from gpu_dra.cluster.api import Api
from gpu_dra.cluster.claims import ClaimReader
from gpu_dra.cluster.publisher import Publisher
from gpu_dra.cluster.watch import SliceWatch
from gpu_dra.kubelet import dra, servers
from gpu_dra.kubelet.sockets import Registered, Sockets

# Between two rounds of a loop, however often it is woken.
_PAUSE_SECONDS = 0.05


def serve(settings: Settings, background: Background) -> int:
    name, stopping, is_serving = settings.node_name, background.stopping, threading.Event()
    registry = settings.kubelet_registrar_directory_path
    sockets = Sockets.under(registry, settings.plugin_folder, settings.pod_uid)
    sockets.check_lengths()
    api = Api(settings.kubeconfig)
    core = Core(
        settings,
        ClaimReader(api, name),
        partial(examine.in_child, settings.machine),
        partial(deployments.delete, api, settings.namespace),
    )
    sockets.reserve(core.locks)
    registered = Registered(sockets, core.locks)
    standby = Standby(sockets, KubeletState(settings.kubelet_roots), core.events, background)

    def take_lead() -> bool:
        return not sockets.rival() and core.locks.seize("the slices")

    publisher = Publisher(api, name, core.offer, take_lead, registered)
    watch = SliceWatch(api, name, publisher.doubt)

    def sweep() -> None:
        sockets.remove_dead_ones(core.locks)
        core.sweep.turn()

    def look_for_rivals() -> None:
        standby.step_down_for_rival()
        core.look_for_device_plugin()

    def is_alive() -> bool:
        is_reachable = sockets.exist() and not registered.is_refused
        return not stopping.is_set() and (is_reachable or not is_serving.is_set())

    with contextlib.ExitStack() as running:
        running.enter_context(core.inventory.notifying(publisher.woken))
        running.enter_context(
            _probes(settings, is_alive, lambda: registered.is_set() and publisher.is_published)
        )
        meter = _serve_metrics(settings, core, publisher, registered, standby)
        background.repeat("events", partial(node_events.send_next, api, name, core.events))
        if not standby.wait_for_turn():
            return background.wait()
        _check_hook(settings)
        # First, as it also notices when NVML hangs in a takeover's scan.
        background.repeat("xids", core.monitor.hear_event)
        if not background.completes(core.recover):
            return background.wait()
        finish = running.enter_context(servers.serve(sockets, core.lifecycle, registered, meter))
        is_serving.set()
        log.info("serving", node=name, socket=sockets.dra, driver_root=settings.machine.driver_root)
        background.repeat("scan", core.scan, _PAUSE_SECONDS)
        background.repeat("publish", partial(publisher.turn, stopping), _PAUSE_SECONDS)
        background.repeat("watch", partial(watch.turn, stopping), _PAUSE_SECONDS)
        background.repeat("sweep", sweep, SWEEP_SECONDS)
        background.repeat("rivals", look_for_rivals, SWEEP_SECONDS)
        return background.wait(finish)


def _probes(
    settings: Settings, is_alive: Callable[[], bool], is_ready: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    if settings.healthcheck_port < 0:
        return contextlib.nullcontext()
    from gpu_dra.kubelet import probes

    return probes.serve(settings.healthcheck_port, is_alive=is_alive, is_ready=is_ready)


def _serve_metrics(
    settings: Settings,
    core: Core,
    publisher: Publisher,
    registered: threading.Event,
    standby: Standby,
) -> dra.Meter:
    if settings.http_endpoint is None:
        return lambda *_: contextlib.nullcontext()
    from gpu_dra.metrics import calls, endpoint, state

    def rivals() -> dict[str, bool]:
        return {"dra_plugin": standby.is_waiting, "device_plugin": bool(core.taken())}

    counted = calls.Calls()
    observed = state.State(core.lifecycle, publisher, registered, counted.preparing, rivals)
    endpoint.serve(settings.http_endpoint, settings.metrics_path, (*counted.collectors, observed))
    return counted.meter


def _check_hook(settings: Settings) -> None:
    """Only a warning, because a plugin in a container may not see the host's files."""
    hook = settings.nvidia_cdi_hook_path
    if hook and not (hook.exists() or settings.on_host(hook).exists()):
        log.warning(
            "--nvidia-cdi-hook-path is not visible here; if the host lacks it, no container starts",
            path=hook,
        )
