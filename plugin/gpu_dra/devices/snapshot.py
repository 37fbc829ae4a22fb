"""The node's GPUs and their faults at one moment. It never changes, so any thread may read it."""

import dataclasses
import functools
import types
from collections.abc import Mapping

from gpu_dra import nvml
from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.devices.health import Fault
from gpu_dra.errors import PluginError


@dataclasses.dataclass(frozen=True)
class Snapshot:
    versions: nvml.Versions | None = None
    """None without a working driver, and `problem` then says why."""
    problem: str | None = None
    found: tuple[Gpu | Withheld, ...] = ()
    """In the order of NVML's indices."""
    faults: Mapping[str, Fault] = dataclasses.field(default_factory=dict)
    """By UUID."""
    vanished: frozenset[str] = frozenset()
    """The names of GPUs that were offered and are no longer on the bus."""

    @functools.cached_property
    def gpus(self) -> Mapping[str, Gpu]:
        by_name = {gpu.name: gpu for gpu in self.found if isinstance(gpu, Gpu)}
        return types.MappingProxyType(by_name)

    @functools.cached_property
    def uuids(self) -> Mapping[str, str]:
        """The hardware that each name means now, whether it is offered or not."""
        return types.MappingProxyType({e.name: e.uuid for e in self.found if e.uuid})

    @property
    def is_pending(self) -> bool:
        return any(isinstance(entry, Withheld) and entry.pending for entry in self.found)

    def fault(self, gpu: Gpu) -> Fault | None:
        return self.faults.get(gpu.uuid)

    def gpu(self, name: str) -> Gpu:
        if gpu := self.gpus.get(name):
            return gpu
        if self.problem:
            raise PluginError(f"device {name} is unavailable: {self.problem}")
        withheld = [f"{e.name}: {e.reason}" for e in self.found if isinstance(e, Withheld)]
        raise PluginError(
            f"device {name} is not among this node's GPUs ({', '.join(sorted(self.gpus)) or 'none'}"
            f"{''.join(f'; {line}' for line in withheld)}); "
            "delete the pod, so that its claim is allocated anew"
        )


UNSCANNED = Snapshot(problem="the GPUs have not been scanned yet")
