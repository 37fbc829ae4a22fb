"""The step that puts a claim's devices under an MPS daemon, and the daemons' health."""

import hashlib
import time
from pathlib import Path

from gpu_cdi.spec import Edits, Mount
from gpu_dra.deadline import Deadline
from gpu_dra.devices.step import GpuStep, Node
from gpu_dra.devices.target import Target
from gpu_dra.errors import PluginError
from gpu_dra.mps import protocol
from gpu_dra.mps.folder import DaemonFolder, Settings, Wish

_PIPE = "/tmp/nvidia-mps"
_WRITABLE = ("rw", "nosuid", "nodev", "bind")
# For a supervisor that is starting. The GPU is locked meanwhile, so not the whole call.
SUPERVISOR_SECONDS = 10.0


class JoinMps(GpuStep, frozen=True, tag="mps"):
    """It stands in the journal of the first target's GPU."""

    root: str
    boot_id: str
    targets: tuple[Target, ...]
    settings: Settings

    @property
    def key(self) -> str:
        return f"mps-{self._folder.path.name}"

    @property
    def edits(self) -> Edits:
        return client_edits(self._folder)

    def apply(self, node: Node, deadline: Deadline) -> None:
        names = tuple(target.name for target in self.targets)
        uuids = tuple(
            target.require_instance(node, deadline)[1].uuid if target.place else target.gpu_uuid
            for target in self.targets
        )
        self.enter(node, "")
        self._folder.set_wish(Wish(self.boot_id, names, uuids, self.settings))
        try:
            waiting = Deadline.after(min(SUPERVISOR_SECONDS, deadline.remaining()))
            waiting.retry(lambda: self._sync(deadline, is_wanted=True))
        except PluginError as error:
            raise PluginError(f"cannot start MPS on {', '.join(names)}: {error}") from error

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        self._folder.set_wish(None)
        try:
            self._sync(deadline, is_wanted=False)
        except protocol.NoSupervisorError:
            # Daemons end with the supervisor's container, and a pod must not wait for a new one.
            if self._folder.is_running():
                raise
            self._folder.remove()

    @property
    def _folder(self) -> DaemonFolder:
        """Named for the devices and not the claim, so that the shares of a device meet in it."""
        parts = [self.boot_id, *(f"{target.gpu_uuid}/{target.name}" for target in self.targets)]
        digest = hashlib.sha256(" ".join(parts).encode()).hexdigest()
        return DaemonFolder(Path(self.root, digest[:16]))

    def _sync(self, deadline: Deadline, *, is_wanted: bool) -> None:
        daemon_id = self._folder.path.name
        protocol.sync(Path(self.root), daemon_id, deadline.remaining(), is_wanted=is_wanted)


def client_edits(folder: DaemonFolder) -> Edits:
    mounts = {_PIPE: folder.pipe, "/dev/shm": folder.shm}
    return Edits(
        env=(f"CUDA_MPS_PIPE_DIRECTORY={_PIPE}",),
        mounts=tuple(Mount(str(source), path, _WRITABLE) for path, source in mounts.items()),
    )


def troubles(root: Path, boot_id: str) -> dict[str, str]:
    """By device name. A daemon that has never run is its prepare's business."""
    found: dict[str, str] = {}
    for folder in DaemonFolder.all_in(root):
        if (status := folder.status()) is None:
            continue
        if status.until is None:
            message = f"its MPS daemon is down: {status.trouble}"
        elif not folder.is_running():
            message = "its MPS daemon is down; check that gpu-dra mps runs on the node"
        elif time.monotonic() < status.until:
            message = f"its MPS daemon was restarted, which ended its clients: {status.trouble}"
        else:
            continue
        # Read last, as an unprepare removes the wish first.
        if (wish := folder.wish()) and wish.boot_id == boot_id:
            found |= dict.fromkeys(wish.devices, message)
    return found
