"""What one scan found. It never changes, so any thread may read it."""

import dataclasses
import functools
import types
from collections.abc import Mapping

from gpu_dra import nvml
from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.errors import PluginError


@dataclasses.dataclass(frozen=True)
class Snapshot:
    versions: nvml.Versions | None = None
    """None without a working driver, and `problem` then says why."""
    problem: str | None = None
    found: tuple[Gpu | Withheld, ...] = ()
    """In the order of NVML's indices."""

    @functools.cached_property
    def gpus(self) -> Mapping[str, Gpu]:
        by_name = {gpu.name: gpu for gpu in self.found if isinstance(gpu, Gpu)}
        return types.MappingProxyType(by_name)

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
