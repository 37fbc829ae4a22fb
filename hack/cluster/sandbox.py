"""Namespaces, mounts and a network in which the node's real paths touch nothing of the host's."""

import os
import socket
from pathlib import Path

from hack.cluster import cgroups, errors, layout, linux

_NAMESPACES = linux.MOUNT | linux.NET | linux.UTS | linux.IPC

# The kubelet insists on these values, and no namespace covers them.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_PRIVATE_IN_VAR_LIB = ("kubelet", "containerd", "cni")
_SCRATCH = Path("/run/gpu-dra-sandbox")


def check_prerequisites() -> None:
    if os.geteuid() != 0:
        raise errors.ClusterError("the kubelet and containerd need root: run this with sudo")
    errors.require(
        {
            "ip": "Debian package iproute2",
            "mount": "Debian package mount",
            "openssl": "Debian package openssl",
        }
    )


def is_inside() -> bool:
    return _SCRATCH.exists()


def create(state: layout.State, groups: list[cgroups.Group]) -> None:
    """Move this process, the first of a new PID namespace, into a new sandbox."""
    linux.unshare(_NAMESPACES)
    # Before any other mount, or it would propagate to the host.
    _mount("--make-rprivate", "/")
    cgroups.enter(groups)
    _mount("-t", "proc", "proc", "/proc")
    _mount_node_folders(state)
    for name, value in _KERNEL_SETTINGS.items():
        _cover(Path("/proc/sys", name), f"{value}\n")
    _set_up_network()
    # Pods may ask for mount propagation. The new peer groups end at this namespace.
    _mount("--make-rshared", "/")


def enter(pidfd: int) -> None:
    """Make this process's future children members of the sandbox that `pidfd` is in."""
    folder = os.getcwd()
    linux.setns(pidfd, _NAMESPACES | linux.PID)
    os.chdir(folder)


def _mount_node_folders(state: layout.State) -> None:
    _mount_tmpfs(Path("/run"))
    _SCRATCH.mkdir()
    _replace_var_lib()
    # On disk, so that the plugin's fsync calls cost what they do on a node.
    for source, target in (("kubelet", "/var/lib/kubelet"), ("var-log", "/var/log")):
        (state.root / source).mkdir()
        _mount("--bind", state.root / source, target)
    for folder in ("/var/lib/kubelet/plugins", "/var/lib/kubelet/plugins_registry", "/var/run/cdi"):
        Path(folder).mkdir()
    if Path("/etc/cdi").is_dir():
        _mount_tmpfs(Path("/etc/cdi"))


def _replace_var_lib() -> None:
    """Rebuild /var/lib on a tmpfs, because a new mount point in the real one would outlive us."""
    copy = _SCRATCH / "var-lib"
    copy.mkdir()
    _mount_tmpfs(copy)
    for name in _PRIVATE_IN_VAR_LIB:
        (copy / name).mkdir()
    for entry in Path("/var/lib").iterdir():
        twin = copy / entry.name
        if entry.name in _PRIVATE_IN_VAR_LIB:
            continue
        if entry.is_symlink():
            twin.symlink_to(entry.readlink())
            continue
        if entry.is_dir():
            twin.mkdir()
        else:
            twin.touch()
        _mount("--rbind", entry, twin)
    _mount("--move", copy, "/var/lib")


def _set_up_network() -> None:
    socket.sethostname(layout.NODE_NAME)
    errors.check_output("ip", "link", "set", "lo", "up")
    errors.check_output("ip", "address", "add", f"{layout.NODE_IP}/32", "dev", "lo")
    _cover(Path("/etc/hosts"), f"127.0.0.1 localhost\n{layout.NODE_IP} {layout.NODE_NAME}\n")
    resolv_conf = Path("/etc/resolv.conf").resolve()
    if resolv_conf.is_relative_to("/run"):
        # systemd-resolved keeps it in the host's /run, which is hidden by now.
        resolv_conf.parent.mkdir(parents=True, exist_ok=True)
        resolv_conf.touch()
    _cover(resolv_conf, "")


def _cover(target: Path, text: str) -> None:
    """Show `text` in place of a file of the host's."""
    if target.exists():
        source = _SCRATCH / target.name
        source.write_text(text)
        _mount("--bind", source, target)


def _mount_tmpfs(target: Path) -> None:
    _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", target)


def _mount(*arguments: str | Path) -> None:
    # Without --no-mtab, mount(8) creates /run/mount, at first in the host's /run.
    errors.check_output("mount", "--no-mtab", *arguments)
