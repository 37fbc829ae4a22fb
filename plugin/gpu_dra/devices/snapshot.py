"""The node's GPUs and their faults at one moment. It never changes, so any thread may read it."""

import dataclasses
import functools
import types
from collections.abc import Mapping

from gpu_dra import nvml
from gpu_dra.devices import allocatable, layout
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.devices.health import Fault
from gpu_dra.devices.vfio.function import UNREAD, Function
from gpu_dra.errors import PassingError, PluginError


@dataclasses.dataclass(frozen=True)
class Snapshot:
    versions: nvml.Versions | None = None
    """None without a working driver, and `problem` then says why."""
    problem: str | None = None
    found: tuple[Gpu | Withheld, ...] = ()
    """In the order of NVML's indices."""
    faults: Mapping[str, Fault] = dataclasses.field(default_factory=dict)
    """By the name of the device or of the GPU."""
    vanished: frozenset[str] = frozenset()
    """The names of GPUs that were offered and are no longer on the bus."""
    dynamic_mig: bool = False
    functions: tuple[Function, ...] = ()
    """The GPUs as devices to pass through. There are none unless that is on."""
    away: tuple[Gpu, ...] = ()
    """The GPUs that are passed through, as NVML last told of them."""
    left: tuple[Gpu, ...] = ()
    """The others that NVML has had and now lacks, such as one between two drivers."""

    @functools.cached_property
    def gpus(self) -> Mapping[str, Gpu]:
        by_name = {gpu.name: gpu for gpu in self.found if isinstance(gpu, Gpu)}
        return types.MappingProxyType(by_name)

    @functools.cached_property
    def devices(self) -> Mapping[str, Allocatable]:
        gpus = sorted(self.gpus.values(), key=lambda gpu: gpu.minor)
        found = (device for gpu in gpus for device in allocatable.of(gpu, dynamic=self.dynamic_mig))
        return types.MappingProxyType({device.name: device for device in found})

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """All that a claim can name."""
        return frozenset({*self.devices, *(found.name for found in self.functions)})

    @functools.cached_property
    def uuids(self) -> Mapping[str, str]:
        """The hardware that each name means now, whether it is offered or not."""
        return types.MappingProxyType({e.name: e.uuid for e in self.found if e.uuid})

    @functools.cached_property
    def instances(self) -> frozenset[str]:
        """The identities of all MIG instances."""
        layouts = (gpu.layout for gpu in self.gpus.values())
        return frozenset(layout.identity(i) for found in layouts for i in found.own + found.foreign)

    @property
    def is_pending(self) -> bool:
        return any(isinstance(entry, Withheld) and entry.pending for entry in self.found)

    def gpu_of(self, found: Function) -> Gpu | None:
        """None if NVML has not had it in this boot."""
        gpus = (*self.gpus.values(), *self.away, *self.left)
        return next((gpu for gpu in gpus if gpu.pci_address == found.address), None)

    def function(self, name: str) -> Function:
        for found in self.functions:
            if found.name == name:
                if found.obstacle:
                    kind = PassingError if found.obstacle == UNREAD else PluginError
                    raise kind(f"device {name} is not offered: {found.obstacle}")
                return found
        raise PluginError(
            f"device {name} is not among this node's devices; "
            "turn on the gate PassthroughSupport, or delete the pod"
        )

    def device(self, name: str) -> Allocatable:
        if device := self.devices.get(name):
            return device
        if any(gpu.name == allocatable.gpu_name(name) for gpu in self.away):
            raise PluginError(
                f"device {name} is passed through for another claim; "
                "it is free once that claim's pods have ended"
            )
        if self.problem:
            raise PluginError(f"device {name} is unavailable: {self.problem}")
        notes = [f"{e.name}: {e.reason}" for e in self.found if isinstance(e, Withheld)]
        if gpu := self.gpus.get(allocatable.gpu_name(name)):
            notes += (f"{gpu.name}: {complaint}" for complaint in allocatable.complaints(gpu))
        known = [name for name, device in self.devices.items() if not device.is_on_demand]
        raise PluginError(
            f"device {name} is not among this node's devices "
            f"({'; '.join([', '.join(known) or 'none', *notes])}); "
            "delete the pod, so that its claim is allocated anew"
        )


UNSCANNED = Snapshot(problem="the GPUs have not been scanned yet")
