"""Give the cluster a cgroup subtree of its own, so that all it creates can be found and removed."""

import errno
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import errors, layout, linux

_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Group:
    """The cluster's cgroup in one hierarchy."""

    path: Path
    mount_point: Path
    controllers: str  # Empty in cgroup v2.


def create(state: layout.State) -> list[Group]:
    groups = _plan(state.root.name)
    # Recorded first, so that remove() finds them whenever and wherever it runs.
    _record(state).write_text("".join(f"{group.path}\n" for group in groups))
    for group in groups:
        group.path.mkdir()
        if "cpuset" in group.controllers.split(","):
            # A new v1 cpuset is empty and takes no process.
            for name in ("cpuset.cpus", "cpuset.mems"):
                (group.path / name).write_text((group.path.parent / name).read_text())
    return groups


def enter(groups: list[Group]) -> None:
    """Make the groups the roots that this process sees. It needs a private mount namespace."""
    for group in groups:
        (group.path / "cgroup.procs").write_text("0")
    linux.unshare(linux.CGROUP)
    for group in groups:
        errors.check_output("umount", "--no-mtab", "--lazy", group.mount_point)
        kind = ("cgroup", "-o", group.controllers) if group.controllers else ("cgroup2",)
        errors.check_output("mount", "--no-mtab", "-t", *kind, "cgroup", group.mount_point)
        if not group.controllers:
            # A v2 group that holds processes cannot pass controllers on to containers.
            leaf = group.mount_point / "node"
            leaf.mkdir()
            (leaf / "cgroup.procs").write_text("0")


def remove(state: layout.State) -> None:
    if not _record(state).exists():
        return
    for group in _record(state).read_text().splitlines():
        for folder, _, _ in os.walk(group, topdown=False):
            errors.wait_for(f"{folder} to empty", functools.partial(_try_rmdir, folder), timeout=10)


def _try_rmdir(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def _record(state: layout.State) -> Path:
    return state.root / "cgroups"


def _plan(name: str) -> list[Group]:
    memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().split("\n")]
    own = {fields[1]: Path(fields[2]) for fields in memberships if len(fields) == 3}
    groups = []
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount_point, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if kind not in ("cgroup", "cgroup2") or not mount_point.is_relative_to(_ROOT):
            continue
        controllers = ""
        if kind == "cgroup":
            controllers = next(key for key in own if key.split(",")[0] in options.split(","))
        # Below the caller's own group its limits still hold. Pure v2 offers no controllers there.
        parent = _ROOT if mount_point == _ROOT else mount_point / own[controllers].relative_to(root)
        groups.append(Group(parent / name, mount_point, controllers))
    return groups
