"""The plugin's core in the test's own process, with no sockets and no API server."""

import dataclasses
import json
import threading
import uuid
from pathlib import Path

import msgspec

from gpu_dra import DRIVER_NAME, nvml
from gpu_dra.claims.claim import Allocation, ClaimRef, Config, Result
from gpu_dra.cli.core import Core
from gpu_dra.cli.settings import Settings
from gpu_dra.deadline import Deadline
from gpu_dra.devices import offer
from gpu_dra.devices.scan import reading
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.locks import Locks

NODE_NAME = "test-node"


def result(device, **fields):
    return Result(
        **{"request": "gpu", "driver": DRIVER_NAME, "pool": NODE_NAME, "device": device, **fields}
    )


class Rig:
    def __init__(self, folder, node, **settings):
        self.folder = folder
        self.node = node
        self.cdi_root = folder / "cdi"
        self.state = folder / "plugins" / DRIVER_NAME / "state"
        self.settings = Settings(
            NODE_NAME,
            mock=node.folder,
            cdi_root=self.cdi_root,
            kubelet_plugins_directory_path=folder / "plugins",
        )
        self.allocations = {}
        self.api_is_up = True
        self.delete_deployment = lambda name: None
        self.before_fetch = lambda claim: None
        self._names = (f"claim-{n}" for n in range(10**6))
        self._threads = []
        self.restart(**settings)

    def restart(self, **settings):
        self.stop()
        self.settings = dataclasses.replace(self.settings, **settings)
        self.core = core = Core(self.settings, self, self._examine, self._delete_deployment)
        self.lifecycle, self.ledger = core.lifecycle, core.lifecycle.ledger
        core.recover()
        core.inventory.want_scan()
        core.scan()
        self._stopping = stopping = threading.Event()

        def loop(turn):
            while not stopping.is_set():
                turn()

        for turn in (core.scan, core.monitor.hear_event):
            self._threads.append(threading.Thread(target=loop, args=[turn], daemon=True))
            self._threads[-1].start()

    def stop(self):
        while self._threads:
            self._stopping.set()
            self.core.inventory.want_scan()
            self._threads.pop().join()
            if not self._threads:
                self.core.session.close(lambda event: None)

    def second_instance(self):
        """Shares the files and nothing that guards them in memory."""
        return dataclasses.replace(self.lifecycle, locks=Locks(self.settings.plugin_folder))

    @property
    def snapshot(self):
        return self.core.inventory.snapshot

    def scan(self):
        return self.core.inventory.fresh(Deadline.after(30))

    def sweep(self):
        self.core.sweep.turn()

    def offered(self, **kept):
        return self.core.offer(offer.Kept(**kept)).devices

    def usable(self):
        self.scan()
        return [device.name for device in self.offered() if not device.taints]

    def taints(self, name):
        [device] = [device for device in self.offered() if device.name == name]
        return {taint.key.partition("/")[2]: taint.value for taint in device.taints}

    def events(self):
        return [event.reason for event in self.core.events.unsent.queue]

    def claim(self, *devices, **fields):
        claim = ClaimRef(str(uuid.uuid4()), "team", next(self._names))
        self.allocate(claim, *devices, **fields)
        return claim

    def allocate(self, claim, *devices, config=(), **fields):
        """A device is its name, or a `Result`."""
        results = (result(d, **fields) if isinstance(d, str) else d for d in devices)
        configs = msgspec.convert(config, tuple[Config, ...])
        self.allocations[claim.uid] = Allocation(tuple(results), configs)

    def prepare(self, claim, seconds=20):
        return self.lifecycle.prepare(claim, Deadline.after(seconds))

    def unprepare(self, claim, seconds=20):
        self.lifecycle.unprepare(claim, Deadline.after(seconds))

    def prepared(self, *devices, **fields):
        claim = self.claim(*devices, **fields)
        self.prepare(claim)
        return claim

    def spec_file(self, claim):
        return self.cdi_root / f"k8s.gpu.nvidia.com-claim_{claim.uid}.yaml"

    def spec(self, claim):
        return json.loads(self.spec_file(claim).read_text())

    def container(self, grant):
        """The environment and the mounts' sources, as a runtime merges a grant's CDI devices."""
        env, mounts = {}, {}
        specs = [json.loads(file.read_text()) for file in self.cdi_root.glob("*.yaml")]
        found = {f"{s['kind']}={d['name']}": (s, d) for s in specs for d in s["devices"]}
        seen = []
        for spec, device in map(found.get, grant.cdi_ids):
            for part in [device] if spec in seen else [spec, device]:
                edits = part.get("containerEdits", {})
                env |= dict(line.split("=", 1) for line in edits.get("env", ()))
                mounts |= {m["containerPath"]: Path(m["hostPath"]) for m in edits.get("mounts", ())}
            seen.append(spec)
        return env, mounts

    def record_file(self, claim):
        [file] = self.state.glob(f"*/claims/{claim.uid}*.json")
        return file

    def files(self):
        """Specs, ledger, journal, metadata and wishes for MPS. Of a hold, only the name counts."""
        paths = (*self.cdi_root.rglob("*"), *self.state.glob("*/c[lh]*/**/*"))
        paths += tuple(self.state.glob("*/metadata/**/*"))
        paths += tuple(self.settings.mps_folder.glob("*/wish*"))
        holds = dict.fromkeys(self.state.glob("*/holds/*/*"), b"")
        return holds | {path: path.read_bytes() for path in paths if path.is_file()}

    def fetch(self, claim, deadline):
        self.before_fetch(claim)
        if self.is_gone(claim, deadline):
            raise PluginError("not found")
        return self.allocations[claim.uid]

    def is_gone(self, claim, deadline):
        if not self.api_is_up:
            raise PassingError("the API server is unreachable")
        return not claim.name or claim.uid not in self.allocations

    def _delete_deployment(self, name, deadline):
        self.delete_deployment(name)

    def _examine(self, scope, index):
        """A child process for each look would make these tests slow. Others test that one."""
        try:
            nvml.init(attach=False)
        except PluginError as error:
            return reading.failure(error)
        try:
            return reading.read(index, scope)
        finally:
            nvml.shutdown()
