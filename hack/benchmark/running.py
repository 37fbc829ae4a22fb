"""Starts a plugin, in folders of its own or in the kubelet's."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpu_dra import DRIVER_NAME, listeners
from gpu_dra.mock import MockNode
from gpu_dra.mock.plugin import wait_for
from hack.benchmark.claims import Claims

GPU_DRA = str(Path(sys.executable).with_name("gpu-dra"))
SHARES = {"FEATURE_GATES": "ConsumableShares=true", "CONSUMABLE_SHARES": "memory"}


class Running:
    start_milliseconds: float

    def __init__(
        self, command: Sequence[str], root: Path, cdi_root: Path, settings: Mapping[str, str]
    ) -> None:
        self.plugins_folder, self.cdi_root, self.log = root / "plugins", cdi_root, root / "log"
        self.dra_socket = self.plugins_folder / DRIVER_NAME / "dra.sock"
        self._command = command
        self._environment = {
            **os.environ,
            **settings,
            "CDI_ROOT": str(cdi_root),
            "KUBELET_REGISTRAR_DIRECTORY_PATH": str(root / "plugins_registry"),
            "KUBELET_PLUGINS_DIRECTORY_PATH": str(self.plugins_folder),
        }
        for folder in (self.plugins_folder, root / "plugins_registry", cdi_root):
            folder.mkdir(exist_ok=True)

    def start(self) -> None:
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log
            )

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def wait_listening(self) -> None:
        wait_for(lambda: listeners.is_live(self.dra_socket), "the plugin's socket")


@contextlib.contextmanager
def plugin(
    command: Sequence[str],
    claims: Claims,
    settings: Mapping[str, str] = {},
    *,
    under_kubelet: bool = False,
) -> Iterator[Running]:
    # As on a node, the records are on disk and the specs in memory.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as disk,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
    ):
        root, cdi_root = ("/var/lib/kubelet", "/var/run/cdi") if under_kubelet else (disk, memory)
        running = Running(command, Path(root), Path(cdi_root), settings)
        claims.delete_slices()
        with claims.awaiting_slices() as wait:
            start = time.perf_counter()
            running.start()
            try:
                wait()
                running.start_milliseconds = (time.perf_counter() - start) * 1000
                yield running
            except BaseException:
                print(running.log.read_text()[-3000:], file=sys.stderr)
                raise
            finally:
                running.stop()


@contextlib.contextmanager
def mock_node(gpus: int = 0, board: str | None = None) -> Iterator[tuple[MockNode, list[str]]]:
    """Also gives the command that runs gpu-dra on it."""
    with tempfile.TemporaryDirectory() as folder:
        node = MockNode.create(folder, {"h100": gpus} if gpus else {}, board=board)
        yield node, [GPU_DRA, "run", "--mock", folder]
