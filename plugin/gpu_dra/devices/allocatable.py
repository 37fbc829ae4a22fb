"""The devices that claims can name on a GPU: the whole of it, and its MIG partitions."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping

from gpu_dra import nvml
from gpu_dra.devices import counters
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.layout import overlap
from gpu_dra.devices.vfio import function

# By NVML's profile index.
_SUFFIXES = {
    **dict.fromkeys((7, 8), "+me"),
    **dict.fromkeys((10, 11, 12, 17), "+gfx"),
    **dict.fromkeys((13, 14), "-me"),
    **dict.fromkeys((15, 16), "+me.all"),
}


@dataclasses.dataclass(frozen=True)
class Partition:
    profile: nvml.Profile
    name: str
    """The profile's, such as `1g.10gb+me`."""
    start: int
    uuid: str | None = None
    """A static one has it. Others are made on demand."""

    @property
    def slices(self) -> range:
        return range(self.start, self.start + self.profile.size)


@dataclasses.dataclass(frozen=True)
class Allocatable:
    gpu: Gpu
    partition: Partition | None = None
    is_offered: bool = True
    """If not, it only serves the claim for which it was made under other settings."""
    is_partitionable: bool = False

    @functools.cached_property
    def name(self) -> str:
        if (part := self.partition) is None:
            return self.gpu.name
        slug = re.sub(r"[^a-z0-9]", "-", part.name.replace(".", ""))
        return f"{self.gpu.name}-mig-{slug}-{part.profile.id}-{part.start}"

    @property
    def uuid(self) -> str | None:
        return self.partition.uuid if self.partition else self.gpu.uuid

    @property
    def slices(self) -> range | None:
        return self.partition.slices if self.partition else None

    @property
    def capacity(self) -> dict[str, int]:
        if part := self.partition:
            slices = {f"memorySlice{at}": 1 for at in part.slices if part.uuid}
            return counters.capacity([part.profile]) | slices
        if self.is_partitionable:
            return counters.capacity(self.gpu.layout.profiles)
        return {"memory": self.gpu.memory_bytes} if self.gpu.memory_bytes else {}

    @property
    def is_on_demand(self) -> bool:
        return self.partition is not None and self.partition.uuid is None


@functools.lru_cache(maxsize=64)
def of(gpu: Gpu, *, dynamic: bool) -> tuple[Allocatable, ...]:
    """In the order in which the scheduler should try them."""
    layout = gpu.layout
    dynamic = dynamic and bool(layout.profiles) and not layout.obstacle
    found = [
        Allocatable(gpu, _partition(gpu, i, i.device.uuid)) for i in layout.foreign if i.device
    ]
    if dynamic:
        found += (Allocatable(gpu, partition) for partition in _possible(gpu))
    else:
        found += (Allocatable(gpu, _partition(gpu, i), is_offered=False) for i in layout.own)
    found.sort(key=_smallest_first)
    if not layout.mode_is_foreign:
        found.append(Allocatable(gpu, None, dynamic or not layout.mode_is_own, dynamic))
    return tuple(found)


def gpu_name(device_name: str) -> str:
    return device_name.partition("-mig-")[0]


def type_of(device_name: str) -> str:
    return "vfio" if function.is_named(device_name) else "mig" if "-mig-" in device_name else "gpu"


def complaints(gpu: Gpu) -> Iterator[str]:
    """Why parts of the GPU are not offered."""
    layout = gpu.layout
    if layout.mode_is_foreign:
        yield "it is in MIG mode, so it is not offered whole"
    if layout.obstacle:
        yield f"no partition is made on demand, as {layout.obstacle}"
    for instance in layout.foreign:
        if not instance.device:
            flaw = "smaller compute instances" if instance.computes else "no compute instance"
            yield (
                f"GPU instance {instance.id} ({_partition(gpu, instance).name}) has {flaw}, so it "
                "is not offered; give it one of full size with nvidia-smi mig -cci"
            )


def profile_name(profile: nvml.Profile, gpu_bytes: int) -> str:
    """As nvidia-smi has it: whole eighths of whole GiB, with a half rounded up."""
    eighths, gibibytes = -(-(profile.memory_mib << 23) // gpu_bytes), -(-gpu_bytes >> 30)
    size = (eighths * gibibytes + 4) // 8
    return f"{profile.compute_slices}g.{size}gb{_SUFFIXES.get(profile.index, '')}"


def _partition(gpu: Gpu, instance: nvml.Instance, uuid: str | None = None) -> Partition:
    profile = gpu.layout.profile_of(instance)
    return Partition(profile, _names(gpu)[profile], instance.start, uuid)


def _names(gpu: Gpu) -> Mapping[nvml.Profile, str]:
    profiles = gpu.layout.profiles
    total = gpu.memory_bytes or max(profile.memory_mib for profile in profiles) << 20
    return {profile: profile_name(profile, total) for profile in profiles}


def _possible(gpu: Gpu) -> list[Partition]:
    """Those that fit beside an administrator's instances. First come those that block least."""
    left = counters.left(gpu.layout)
    possible = [
        Partition(profile, name, start)
        for profile, name in _names(gpu).items()
        for start in profile.starts
        if all(left[key] >= amount for key, amount in counters.cost(profile, start).items())
    ]

    def blocked(one: Partition) -> int:
        return sum(p.profile.size for p in possible if overlap(one.slices, p.slices))

    return sorted(possible, key=blocked)


def _smallest_first(device: Allocatable) -> tuple[int, ...]:
    """The scheduler takes the first that fits. Media engines are scarce, so plain ones lead."""
    assert device.partition
    profile = device.partition.profile
    return profile.compute_slices, profile.size, profile.index, device.is_on_demand
