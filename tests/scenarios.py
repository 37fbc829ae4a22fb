"""The claims that the crash test and the state machine run. A new kind of step adds a row."""

import dataclasses
import re

from gpu_dra import DRIVER_NAME
from tests import sharing


@dataclasses.dataclass(frozen=True)
class Scenario:
    results: tuple[dict, ...]
    config: tuple[dict, ...] = ()

    def allocation(self, node_name):
        base = {"request": "gpu", "driver": DRIVER_NAME, "pool": node_name}
        return {"results": [base | result for result in self.results], "config": self.config}


def share(device, number, memory):
    return {"device": device, "shareID": f"share-{number}", "consumedCapacity": {"memory": memory}}


LIMITED = sharing.mps(threads=50, memory="10Gi")
SCENARIOS = {
    "one GPU": Scenario(({"device": "gpu-0"},)),
    "two GPUs": Scenario(({"device": "gpu-1"}, {"device": "gpu-0", "request": "other"})),
    "admin access": Scenario(({"device": "gpu-0", "adminAccess": True},)),
    "static MIG": Scenario(({"device": "gpu-3-mig-3g40gb-9-0"},)),
    "dynamic MIG": Scenario(({"device": "gpu-0-mig-1g10gb-19-6"},)),
    "time slice": Scenario(({"device": "gpu-1"},), (sharing.time_slice("Long"),)),
    "MPS share": Scenario((share("gpu-0", 1, "50Gi"),), (LIMITED,)),
    "VFIO with metadata": Scenario(({"device": "gpu-vfio-0"},)),
}
# Mixtures of the above, for the state machine alone.
MIXTURES = [
    Scenario(({"device": "gpu-0-mig-3g40gb-9-4"},)),
    Scenario(({"device": "gpu-0-mig-2g20gb-14-0"}, {"device": "gpu-1-mig-1g10gb-me-20-0"})),
    Scenario(({"device": "gpu-3-mig-1g10gb-19-6"},)),
    Scenario((share("gpu-0", 2, "20Gi"),), (LIMITED,)),
    Scenario((share("gpu-0", 3, "20Gi"),), (sharing.time_slice("Short"),)),
    Scenario((share("gpu-1-mig-3g40gb-9-4", 4, "10Gi"),), (sharing.mps(kind="MigDeviceConfig"),)),
]
GATES = frozenset({"DynamicMIG", "ConsumableShares", "PassthroughSupport", "DeviceMetadata"})
SHARES = "memory"


def set_up(node):
    """On a node of four H100s. No claim above names gpu-2, and gpu-vfio-0 is gpu-1."""
    [uuid] = [gpu["uuid"] for gpu in node.show()["gpus"] if gpu["minor"] == 3]
    node.mig(uuid, "3g.40gb")
    (node.folder / "sys/bus/pci/drivers/vfio-pci").mkdir(exist_ok=True)


def without_mig_uuids(value):
    """An instance that is made again gets another."""
    return re.sub(r"MIG-[0-9a-f-]{36}", "MIG-", repr(value))
