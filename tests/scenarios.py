"""The claims that the crash test and the state machine run. A new kind of step adds a row."""

import dataclasses

from gpu_dra import DRIVER_NAME


@dataclasses.dataclass(frozen=True)
class Scenario:
    results: tuple[dict, ...]
    config: tuple[dict, ...] = ()

    def allocation(self, node_name):
        base = {"request": "gpu", "driver": DRIVER_NAME, "pool": node_name}
        return {"results": [base | result for result in self.results], "config": self.config}


SCENARIOS = {
    "one GPU": Scenario(({"device": "gpu-0"},)),
    "two GPUs": Scenario(({"device": "gpu-1"}, {"device": "gpu-0", "request": "other"})),
    "admin access": Scenario(({"device": "gpu-0", "adminAccess": True},)),
}
