"""The plugin's core in the test's own process, with no sockets and no background threads."""

import json
import uuid

from gpu_cdi.folder import SpecFolder
from gpu_cdi.roots import Root, Roots
from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.deadline import Deadline
from gpu_dra.devices.driver_spec import DriverSpec
from gpu_dra.devices.inventory import Inventory
from gpu_dra.devices.step import Node
from gpu_dra.locks import Locks

NODE_NAME = "test-node"


def roots_of(node):
    return Roots(Root(node.driver_root, node.driver_root), node.folder)


def inventory_of(node, excluded=frozenset()):
    inventory = Inventory(roots_of(node), lambda _: node.library(), excluded)
    inventory.scan()
    return inventory


def result(device, **fields):
    return Result(
        **{"request": "gpu", "driver": DRIVER_NAME, "pool": NODE_NAME, "device": device, **fields}
    )


class Rig:
    def __init__(self, folder, node):
        self.folder = folder
        self.node = node
        self.cdi_root = folder / "cdi"
        self.state = folder / "state"
        self.allocations = {}
        self.before_fetch = lambda claim: None
        self.restart()

    def restart(self):
        """New objects over the same folders. The earlier ones go on working, as in an upgrade."""
        locks = Locks(self.folder / "locks")
        specs = SpecFolder(self.cdi_root)
        self.inventory = inventory_of(self.node)
        driver_spec = DriverSpec(specs, roots_of(self.node), None, locks)
        driver_spec.follow(self.inventory.snapshot)
        boot_id = (self.node.folder / "proc/sys/kernel/random/boot_id").read_text().strip()
        self.ledger = Ledger(self.state, boot_id)
        node = Node(NODE_NAME, self.inventory, specs, driver_spec)
        self.lifecycle = Lifecycle(node, self.ledger, locks, self._fetch)

    def claim(self, *devices, **fields):
        claim = ClaimRef(str(uuid.uuid4()), "team", f"claim-{len(self.allocations)}")
        self.allocate(claim, *devices, **fields)
        return claim

    def allocate(self, claim, *devices, **fields):
        self.allocations[claim.uid] = Allocation(tuple(result(d, **fields) for d in devices))

    def prepare(self, claim, seconds=20):
        return self.lifecycle.prepare(claim, Deadline.after(seconds))

    def preparer(self):
        """Keeps to the present instance, also after a restart."""
        lifecycle = self.lifecycle
        return lambda claim: lifecycle.prepare(claim, Deadline.after(20))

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

    def record_file(self, claim):
        [file] = self.state.glob(f"*/claims/{claim.uid}.*")
        return file

    def files(self):
        paths = (*self.cdi_root.rglob("*"), *self.state.rglob("*"))
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def _fetch(self, claim, deadline):
        self.before_fetch(claim)
        return self.allocations[claim.uid]
