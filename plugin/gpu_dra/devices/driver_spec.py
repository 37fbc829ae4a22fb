"""The one CDI spec that all claims share: the driver's mounts, hooks and control nodes.

Runtimes re-read every spec at each change and never merge equal hooks, so these stand only once.
"""

import functools

from gpu_cdi import atomic, driver, folder, names
from gpu_cdi.roots import Roots
from gpu_cdi.spec import Device, Edits, Spec
from gpu_dra import errors, log
from gpu_dra.deadline import Deadline
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.locks import Locks

_KIND = "k8s.gpu.nvidia.com/driver"
_NAME = "files"
# The same for every driver version, as the kubelet keeps a claim's IDs for container restarts.
DEVICE_ID = names.device_id(_KIND, _NAME)


class Installed:
    """One look at the driver on disk."""

    def __init__(self, roots: Roots, version: str, hook: str | None) -> None:
        self.driver = driver.Driver(roots, version, hook)
        self.gpu_edits = functools.cache(self.driver.gpu_edits)
        # A spec's own edits apply once, however many of a container's GPUs name the device.
        device = Device(_NAME, Edits(env=(driver.NO_OTHER_GPUS,)))
        self.content = Spec(_KIND, (device,), self.driver.common_edits).encode()

    def is_current(self, version: str) -> bool:
        return self.driver.version == version and not self.driver.changed_on_disk()


class DriverSpec:
    def __init__(self, cdi_root: str, roots: Roots, hook: str | None, locks: Locks) -> None:
        self._file = folder.file(cdi_root, _KIND, _NAME)
        self._roots = roots
        self._hook = hook
        self._locks = locks
        self._installed: Installed | None = None
        self._last_problem: str | None = None

    def ensure(self, version: str, deadline: Deadline) -> Installed:
        """Make the spec on disk match the driver on disk."""
        installed = self._installed
        if (
            installed
            and installed.is_current(version)
            and atomic.holds(self._file, installed.content)
        ):
            return installed
        with self._locks.hold(["the driver's CDI spec"], deadline):
            installed = before = self._installed
            if installed is None or not installed.is_current(version):
                installed = self._installed = Installed(self._roots, version, self._hook)
            if before is None or before.content != installed.content:
                _log_found(installed.driver)
            atomic.write(self._file, installed.content)
            return installed

    def follow(self, snapshot: Snapshot) -> None:
        """Keep the spec right between prepares too: a restarted container reads it again."""
        if snapshot.versions is None:
            return
        problem = None
        try:
            self.ensure(snapshot.versions.driver, Deadline.after(5))
        except errors.EXPECTED as error:
            problem = errors.explain(error)
            if problem != self._last_problem:
                log.error("cannot write the driver's CDI spec", error=problem)
        self._last_problem = problem


def _log_found(found: driver.Driver) -> None:
    log.info(
        "found the driver's files", version=found.version, mounts=len(found.common_edits.mounts)
    )
    for gap in found.gaps():
        log.warning("CUDA will not work in containers", reason=gap)
