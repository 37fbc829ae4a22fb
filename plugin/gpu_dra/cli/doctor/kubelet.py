"""Checks the kubelet's folders, and the plugins that live in them."""

import os
from collections.abc import Iterator

from gpu_dra import listeners
from gpu_dra.boot import Boot
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.claims.ledger import Ledger
from gpu_dra.cli import overview
from gpu_dra.cli.doctor import processes
from gpu_dra.cli.doctor.finding import Finding, fail, ok, warn
from gpu_dra.cli.settings import Settings
from gpu_dra.devices.device_plugin import DevicePlugin
from gpu_dra.devices.scan.health_store import StoredHealth
from gpu_dra.kubelet.sockets import Presence, Sockets
from gpu_dra.mps import protocol

_SET_FOLDERS = (
    "set KUBELET_PLUGINS_DIRECTORY_PATH and KUBELET_REGISTRAR_DIRECTORY_PATH (in the chart, "
    "kubeletPlugin.kubeletPluginsDirectoryPath and .kubeletRegistrarDirectoryPath)"
)


def check_folders(settings: Settings) -> Iterator[Finding]:
    registry = settings.kubelet_registrar_directory_path
    plugins = settings.kubelet_plugins_directory_path
    problems = [
        fail(f"{folder} is no folder", f"{_SET_FOLDERS} to those below the kubelet's --root-dir")
        if not folder.is_dir()
        else fail(f"cannot write in {folder}", "run as root, and mount it read-write")
        # A pod has only the plugin's own folder mounted.
        for folder in (
            registry,
            settings.plugin_folder if settings.plugin_folder.exists() else plugins,
        )
        if not (folder.is_dir() and os.access(folder, os.W_OK))
    ]
    for words in list(processes.command_lines(settings.host_root, "kubelet"))[:1]:
        root = processes.flag(words, "--root-dir") or "/var/lib/kubelet"
        if settings.on_host(f"{root}/plugins_registry") != settings.on_host(registry):
            cause = f"the kubelet's folder is {root}, so it does not look into {registry}"
            problems.append(fail(cause, f"{_SET_FOLDERS} to those below {root}"))
    if not KubeletState(settings.kubelet_roots).is_visible():
        cause = f"cannot see the kubelet's own files in {plugins.parent}, which guard the sweep"
        problems.append(warn(cause, "mount the host's / and name it as HOST_ROOT"))
    yield from problems or [ok(f"{registry} and {plugins}")]
    Sockets.under(registry, settings.plugin_folder, settings.pod_uid).check_lengths()


def check_registration(settings: Settings) -> Iterator[Finding]:
    presence = Presence.in_folder(settings.plugin_folder)
    if presence.is_registered:
        yield ok("the plugin runs, and the kubelet has registered it")
    elif presence.is_serving:
        yield fail(
            "the plugin runs, but the kubelet has not registered it",
            "check that the kubelet runs, and look for a refusal in the plugin's log",
        )
    elif presence.is_running:
        yield fail("the plugin is waiting, and does not serve yet", "see its log, and the rivals")
    else:
        yield fail(f"no gpu-dra serves in {settings.plugin_folder}", "start it, or read its log")
    if not listeners.is_live(protocol.socket_in(settings.mps_folder)):
        cause = "no MPS supervisor runs, so claims with MPS fail"
        yield warn(cause, "run gpu-dra mps (mps.enabled in the chart), or read its log")


def check_rivals(settings: Settings) -> Iterator[Finding]:
    found, device_plugin = [], DevicePlugin(settings.kubelet_roots)
    if rival := overview.go_plugin(settings, Presence.in_folder(settings.plugin_folder)):
        found.append(fail(rival, "remove it from this node, and gpu-dra takes over its claims"))
    if socket := device_plugin.socket():
        fix = "stop it on this node, as its GPUs are not offered while it runs"
        found.append(fail(f"NVIDIA's device plugin is live at {socket}", fix))
    else:
        for name, reason in device_plugin.taken(
            StoredHealth(_boot(settings).folder).roster().gpus
        ).items():
            cause, _, fix = reason.partition("; ")
            found.append(warn(f"{name} is not offered, as {cause}", fix))
    yield from found or [ok("no other GPU plugin is live")]


def check_health(settings: Settings) -> Iterator[Finding]:
    """As the plugin last saw it."""
    found = overview.read(settings, boot := _boot(settings))
    if problem := StoredHealth(boot.folder).roster().problem:
        cause, _, fix = problem.rpartition("; ")
        yield fail(cause, fix)
    sick = [device for device in found.devices if device.health == "unhealthy"]
    for device in sick:
        yield warn(f"{device.name}: {device.reason}", "follow the runbook in docs/health.md")
    if unfinished := len(Ledger(boot.folder).unfinished_uids()):
        fix = "if gpu-dra status still shows them in a minute, read the plugin's log"
        yield warn(f"claims that are half prepared or half undone: {unfinished}", fix)
    if found.devices and not (problem or sick):
        yield ok(f"no fault is known of {len(found.devices)} devices")


def _boot(settings: Settings) -> Boot:
    return Boot.current(settings.plugin_folder, settings.machine.roots.host)
