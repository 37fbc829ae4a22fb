"""Checks the driver's files, its device nodes and the hook."""

import contextlib
import os
from collections.abc import Callable, Iterator

from gpu_cdi import files, libraries, nodes
from gpu_cdi.errors import CdiError
from gpu_cdi.roots import Root
from gpu_dra import errors
from gpu_dra.cli import gates
from gpu_dra.cli.doctor.finding import Finding, fail, ok, warn
from gpu_dra.cli.doctor.runtime import Runtime
from gpu_dra.cli.settings import Settings
from gpu_dra.devices import hook, pci
from gpu_dra.devices.vfio import function

_SET_ROOT = "set NVIDIA_DRIVER_ROOT (nvidiaDriverRoot in the chart)"


def check_files(settings: Settings) -> Iterator[Finding]:
    root = settings.machine.roots.driver
    module = settings.machine.roots.host / "sys/module/nvidia/version"
    loaded = module.read_text().strip() if module.exists() else None
    if loaded is None:
        yield fail("the nvidia kernel module is not loaded", "install it, and run modprobe nvidia")
    try:
        nvml = libraries.find_nvml(root)
    except CdiError as error:
        places = "/run/nvidia/driver with the GPU Operator, /home/kubernetes/bin/nvidia on GKE"
        yield fail(str(error), f"install the driver, or {_SET_ROOT}: {places}")
        return
    if not (settings.mock or settings.on_host(root.on_host(nvml)).exists()):
        yield _not_on_host(settings, root.on_host(nvml))
    version = nvml.partition(".so.")[2]
    if loaded and loaded != version:
        yield fail(
            f"the libraries are of driver {version}, but the kernel module is {loaded}",
            "reboot, to finish the driver's upgrade",
        )
    elif loaded:
        yield ok(f"libraries and kernel module {version}, under {root.host_path}")
    if all(lib.name != f"libcuda.so.{version}" for lib in libraries.find_all(root, version)):
        yield fail(f"libcuda.so.{version} is missing", "install the driver's CUDA library")
    for program, use in (("nvidia-smi", "time slices"), ("nvidia-cuda-mps-control", "MPS")):
        if not files.find_program(root, program):
            yield warn(f"{program} is missing, so claims with {use} fail", "install it")


def _not_on_host(settings: Settings, path: str) -> Finding:
    if settings.host_root == Settings.host_root and settings.container_driver_root:
        return warn(f"cannot see whether the host has {path}", "mount the host's / as HOST_ROOT")
    return fail(
        f"the host has no {path}, which containers would mount",
        f"{_SET_ROOT} to the host's path of what DRIVER_ROOT_CTR_PATH shows",
    )


def check_nodes(settings: Settings, find_runtime: Callable[[], Runtime]) -> Iterator[Finding]:
    roots = settings.machine.roots
    if not nodes.is_uvm_loaded(roots):
        yield fail(
            "the nvidia-uvm kernel module is not loaded, so CUDA fails",
            "run nvidia-modprobe -u -c=0, also at each boot",
        )
    wanted = [node for node in nodes.control_nodes(roots) if node.path != "/dev/nvidia-modeset"]
    for address in pci.bound_gpus(roots.host):
        wanted += (nodes.gpu_node(roots, minor) for minor in pci.minors(roots.host, address))
    drivers = (pci.driver(roots.host, address) for address in function.addresses(roots.host))
    if not (pci.bound_gpus(roots.host) or any(map(function.is_vfio_driver, drivers))):
        yield fail("the driver has no GPU", "look for the cause in lspci -k and dmesg")
    if missing := [node.path for node in wanted if not roots.dev.resolve(node.path)]:
        yield fail(
            f"{roots.dev.on_host('/dev')} lacks {', '.join(missing)}",
            "run nvidia-smi and nvidia-modprobe -u -c=0 on the node, also at each boot",
        )
    host = Root(roots.host, Settings.host_root)
    links = {f"/dev/char/{n.major}:{n.minor}": n.path for n in wanted if n.path not in missing}
    if unlinked := [path for link, path in links.items() if not host.resolve(link)]:
        is_at_risk = False
        with contextlib.suppress(*errors.EXPECTED):  # The runtime's own check reports that.
            is_at_risk = find_runtime().uses_systemd
        yield (fail if is_at_risk else warn)(
            f"/dev/char has no link to {', '.join(unlinked)}, so with systemd's cgroup driver "
            "a daemon-reload takes GPUs from running containers",
            "run nvidia-ctk system create-dev-char-symlinks --create-all, also at each boot",
        )
    elif not missing:
        yield ok(f"{len(wanted)} nodes, with their /dev/char links")


def check_hook(settings: Settings) -> Iterator[Finding]:
    path, source = settings.hook_path, settings.nvidia_cdi_hook_source
    if path is None and settings.mock and not source:
        yield ok("mock GPUs need none")
        return
    if path is None:
        is_noexec = source and source.is_file()
        why = f"{settings.plugin_folder} is mounted noexec" if is_noexec else "none is set"
        yield warn(
            f"containers get no nvidia-cdi-hook, as {why}, so ldconfig -p lacks the driver",
            "set NVIDIA_CDI_HOOK_PATH (nvidiaCDIHookPath in the chart) to the host's copy",
        )
        return
    is_ours = settings.nvidia_cdi_hook_path is None
    seen = path if is_ours else settings.on_host(path)
    if not seen.is_file():
        fix = "install it, or correct NVIDIA_CDI_HOOK_PATH"
        if is_ours:
            fix = "restart the plugin, which installs it before it serves"
        yield fail(f"the host has no {path}, so no GPU container starts", fix)
    elif not (os.access(seen, os.X_OK) and hook.can_run_from(seen)):
        yield fail(f"{path} cannot be run", "make it executable, on a mount without noexec")
    else:
        yield ok(str(path))


def check_passthrough(settings: Settings) -> Iterator[Finding]:
    if gates.PASSTHROUGH not in settings.feature_gates:
        return
    host = settings.machine.roots.host
    obstacles = {address: function.obstacle(host, address) for address in function.addresses(host)}
    free = sum(obstacle is None for obstacle in obstacles.values())
    for address, obstacle in obstacles.items():
        if obstacle:
            cause, _, fix = obstacle.partition("; ")
            yield (warn if free else fail)(f"{address} is not offered, as {cause}", fix)
    if free:
        yield ok(f"{free} GPUs can be passed through")
