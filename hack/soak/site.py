"""The processes and folders under test, and what can be seen of them from outside."""

import collections
import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from gpu_dra.boot import Boot
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.scan.health_store import StoredHealth
from gpu_dra.mock import MockNode, kubelet
from gpu_dra.mock.api_server import ApiServer
from gpu_dra.mock.plugin import MpsSupervisor, Plugin
from gpu_dra.mps.folder import DaemonFolder
from hack.soak import asks

_GATES = ("DynamicMIG", "ConsumableShares", "PassthroughSupport", "DeviceMetadata")


class Failure(Exception):
    pass


class Footprint(NamedTuple):
    kib: int
    threads: int
    files: int


class Site:
    def __init__(self, folder: Path, running: contextlib.ExitStack) -> None:
        self.node = MockNode.create(folder / "node", {"h100": asks.GPUS})
        self.uuids = {f"gpu-{gpu['minor']}": gpu["uuid"] for gpu in self.node.show()["gpus"]}
        self.node.mig(self.uuids[asks.STATIC_GPU], *asks.STATIC_PROFILES)
        (self.node.folder / "sys/bus/pci/drivers/vfio-pci").mkdir(exist_ok=True)
        self.resets = collections.Counter[str]()
        """By GPU. It is odd while the GPU is faulty."""
        self.server = running.enter_context(ApiServer(folder, "soak"))
        on_mock = "--mock", str(self.node.folder)
        gates = "--feature-gates", ",".join(f"{gate}=true" for gate in _GATES)
        flags = *on_mock, *gates, "--consumable-shares", "memory", "--http-endpoint", "127.0.0.1:0"
        running.callback(self._unmount)
        self.supervisor = running.enter_context(MpsSupervisor(folder, *on_mock))
        self.plugin = running.enter_context(Plugin(folder, self.server.kubeconfig, "soak", *flags))
        self.kubelet = running.enter_context(self.plugin.register())
        self.supervisor.wait_serving()

    def kill(self, child: Plugin | MpsSupervisor) -> None:
        self.check_processes()
        child.process.kill()
        child.process.wait()
        child.start()
        child.wait_serving()
        kubelet.handshake(self.plugin.sockets.registration)

    def check_processes(self) -> None:
        for child in (self.plugin, self.supervisor):
            if child.process.poll() is not None:
                raise Failure(f"{child.command[3]} ended by itself: {child.log()[-2000:]}")
            if bug := re.search(r".*Traceback.*", child.log()):
                raise Failure(bug[0])

    def gpu(self, name: str) -> dict[str, Any]:
        return dict(next(g for g in self.node.show()["gpus"] if g["uuid"] == self.uuids[name]))

    def has_read_fault(self, name: str) -> bool:
        boot = Boot.current(self.plugin.state_folder, self.node.folder)
        return bool(StoredHealth(boot.folder).read(self.uuids[name]).health.symptoms)

    def spec(self, claim_uid: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            return Path(WriteSpec(claim_uid, str(self.plugin.cdi_root)).file).read_text()
        return ""

    def offered(self) -> dict[str, bool]:
        """Whether each device has a taint."""
        lists = (found["spec"].get("devices") or () for found in self.server.slices())
        return {device["name"]: "taints" in device for devices in lists for device in devices}

    def state(self) -> set[str]:
        """All that must be the same whenever no claim is held. A new instance has a new UUID."""
        hardware = (re.sub(r"MIG-[\w-]{36}", "", str(gpu)) for gpu in self.node.show()["gpus"])
        paths = (
            p for root in (self.plugin.cdi_root, self.plugin.state_folder) for p in root.rglob("*")
        )
        # The folders of each GPU's holds and journal stay, and there are no more than GPUs.
        files = (str(p) for p in paths if not (p.is_dir() and _is_fixed(p)))
        return {*hardware, *files, *map(str, self.offered().items()), *self._other_processes()}

    def footprint(self, child: Plugin | MpsSupervisor) -> Footprint:
        process = Path(f"/proc/{child.process.pid}")
        kib, threads = re.findall(r"(?:VmRSS|Threads):\s*(\d+)", (process / "status").read_text())
        return Footprint(int(kib), int(threads), len([*(process / "fd").iterdir()]))

    def _other_processes(self) -> list[str]:
        """Children, zombies among them, and the orphans of killed processes."""
        ours, found = {self.plugin.process.pid, self.supervisor.process.pid}, []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
                command = (process / "cmdline").read_bytes()
                is_related = parent in ours or bytes(self.node.folder) in command
                if is_related and int(process.name) not in ours:
                    found.append(f"process {process.name}: {command!r}")
        return found

    def _unmount(self) -> None:
        for daemon in DaemonFolder.all_in(self.plugin.state_folder / "mps"):
            daemon.remove()


def _is_fixed(folder: Path) -> bool:
    per_gpu = ("holds", "changes")
    return folder.parent.name in per_gpu or folder.name in (*per_gpu, "claims", "metadata")
