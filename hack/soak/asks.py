"""The kinds of claim, and the model's own idea of which can be held together."""

import dataclasses
import random
import uuid
from collections.abc import Collection
from typing import Any

from hack.benchmark.claims import gpu_config

Json = dict[str, Any]

GPUS = 6
STATIC_GPU, STATIC_PROFILES = "gpu-0", ("3g.40gb",)
# By PCI order. With a second one, the two could come back with each other's minors.
VFIO_GPU, VFIO_DEVICE = "gpu-1", "gpu-vfio-0"
_OTHERS = [f"gpu-{minor}" for minor in range(1, GPUS)]
_SHARE_GIB, _GPU_GIB = 16, 79
_ALL_SLICES = range(8)
_PARTITIONS = {
    **{f"1g10gb-19-{start}": range(start, start + 1) for start in range(7)},
    **{f"2g20gb-14-{start}": range(start, start + 2) for start in (0, 2, 4)},
    **{f"3g40gb-9-{start}": range(start, start + 4) for start in (0, 4)},
}
_SHARING = {
    "time slice": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}},
    "MPS": {"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}},
}
# The kinds that start programs or change drivers are rare, as each takes as long as 50 others.
WEIGHTS = {
    "whole": 300,
    "two GPUs": 60,
    "admin access": 200,
    "share": 160,
    "static MIG": 100,
    "dynamic MIG": 150,
    "time slice": 14,
    "MPS": 12,
    "VFIO": 4,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Ask:
    kind: str
    devices: tuple[str, ...]
    gpus: tuple[str, ...]
    slices: range = _ALL_SLICES

    @classmethod
    def draw(cls, kind: str, dice: random.Random) -> "Ask":
        gpus = tuple(dice.sample(_OTHERS, 2 if kind == "two GPUs" else 1))
        if kind == "VFIO":
            return cls(kind, (VFIO_DEVICE,), (VFIO_GPU,))
        if kind == "static MIG":
            return cls(kind, (f"{STATIC_GPU}-mig-3g40gb-9-0",), (STATIC_GPU,), range(4))
        if kind == "dynamic MIG":
            name, slices = dice.choice([*_PARTITIONS.items()])
            return cls(kind, (f"{gpus[0]}-mig-{name}",), gpus, slices)
        return cls(kind, gpus, gpus, range(0) if kind == "admin access" else _ALL_SLICES)

    @property
    def is_share(self) -> bool:
        return self.kind in ("share", "MPS")

    def results(self) -> list[Json]:
        fields: Json = {"adminAccess": True} if self.kind == "admin access" else {}
        if self.is_share:
            amounts = {"memory": f"{_SHARE_GIB}Gi"}
            fields = {"shareID": str(uuid.uuid4()), "consumedCapacity": amounts}
        return [{"device": device, **fields} for device in self.devices]

    def config(self) -> tuple[Json, ...]:
        return (gpu_config(_SHARING[self.kind]),) if self.kind in _SHARING else ()

    def clashes(self, held: Collection["Ask"]) -> list["Ask"]:
        rivals = [
            other
            for other in held
            if {*other.gpus} & {*self.gpus} and {*other.slices} & {*self.slices}
        ]
        are_alike = self.is_share and all(other.kind == self.kind for other in rivals)
        return [] if are_alike and (len(rivals) + 1) * _SHARE_GIB <= _GPU_GIB else rivals

    def is_met_by(self, gpu: Json) -> bool:
        """`gpu` is from `MockNode.show`."""
        if self.kind == "admin access":
            return True
        starts = [found["start"] for found in gpu["instances"] if found["computeInstances"]]
        return bool(
            (self.slices.start in starts if "MIG" in self.kind else gpu["migMode"] != "enabled")
            and gpu["driver"] == ("vfio-pci" if self.kind == "VFIO" else "nvidia")
            and gpu["timeSlice"] == ("long" if self.kind == "time slice" else "default")
            and gpu["computeMode"] == ("exclusiveProcess" if self.kind == "MPS" else "default")
        )
