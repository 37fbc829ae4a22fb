"""The steps for what only the Go plugin makes."""

import re
import shutil
import time
from pathlib import Path

from gpu_cdi.spec import Edits
from gpu_dra import DRIVER_NAME, listeners, log
from gpu_dra.claims.inherit import checkpoint
from gpu_dra.deadline import Deadline
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.step import Node, Step
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.mps.folder import DaemonFolder

_DEFAULT_CDI_ROOT = "/etc/cdi"
# The GPU is locked meanwhile, so the wait for a daemon's end comes in pieces.
_END_SECONDS = 2.0
_POLL_SECONDS = 0.02


class InCheckpoint(Step, frozen=True, tag="go-checkpoint"):
    """It marks a record as inherited."""

    file: str

    def apply(self, node: Node, deadline: Deadline) -> None:
        pass

    def undo(self, node: Node, deadline: Deadline) -> None:
        # Without its chart, the Go plugin has another default than this one.
        WriteSpec(self.claim_uid, _DEFAULT_CDI_ROOT).undo(node, deadline)
        self._remove_metadata(Path(node.site.cdi_root))
        checkpoint.strike(Path(self.file), self.claim_uid, deadline)

    def _remove_metadata(self, cdi_root: Path) -> None:
        """Each request has a spec of its own, and only that names the claim's folder."""
        root = Path(self.file).with_name("dra-device-metadata")
        for spec in cdi_root.glob(f"{DRIVER_NAME}_metadata_{self.claim_uid}_*.json"):
            text = spec.read_text(errors="replace")
            for name in re.findall(rf"/{root.name}/([a-z0-9-]+_[a-z0-9.-]+)/", text):
                if (root / name).exists():
                    shutil.rmtree(root / name)
            spec.unlink()


class MpsDeployment(Step, frozen=True, tag="go-mps"):
    """The Go plugin runs each MPS daemon as a Deployment, which nothing else would delete."""

    path: str
    devices: tuple[str, ...] = ()

    @property
    def edits(self) -> Edits:
        return self._folder.client_edits

    def sharing_of(self, device: str, gpu_uuid: str) -> str | None:
        return "MPS" if device in self.devices else None

    def apply(self, node: Node, deadline: Deadline) -> None:
        if not self._is_running():
            raise PluginError(
                f"the Go plugin's MPS daemon does not run; check its Deployment {self._name}, "
                "or delete the claim's pods"
            )

    def undo(self, node: Node, deadline: Deadline) -> None:
        try:
            node.delete_deployment(self._name, deadline)
        except PassingError:
            raise
        except PluginError as error:
            if self._is_running():
                raise PluginError(f"cannot delete {self._advice}: {error}") from error
            log.warning("a Deployment may be left", name=self._name, error=error)
        waiting = Deadline.after(min(_END_SECONDS, deadline.remaining()))
        while self._is_running():
            if not waiting.remaining():
                raise PassingError(f"an MPS daemon still runs in {self._advice}")
            time.sleep(_POLL_SECONDS)
        self._folder.remove()

    @property
    def _folder(self) -> DaemonFolder:
        return DaemonFolder(Path(self.path))

    @property
    def _name(self) -> str:
        return f"mps-control-daemon-{self._folder.path.name}"

    @property
    def _advice(self) -> str:
        return (
            f"the Go plugin's Deployment {self._name} (delete it yourself, or give that plugin's "
            "namespace as --namespace, which is takeover.namespace in the chart)"
        )

    def _is_running(self) -> bool:
        return listeners.is_live(self._folder.pipe / "control")
