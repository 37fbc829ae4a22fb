"""Turns a claim's configs and shares into steps, and into what its containers are told."""

import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction

import msgspec

from gpu_cdi.spec import NO_EDITS, Edits
from gpu_dra.claims import config
from gpu_dra.claims.config import ConfigError, GpuSharing, MpsConfig
from gpu_dra.claims.precedence import Entry
from gpu_dra.claims.record import RecordedStep
from gpu_dra.claims.use import Use
from gpu_dra.devices import compute_mode
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.compute_mode import SetComputeMode
from gpu_dra.devices.mps import JoinMps
from gpu_dra.devices.step import Site
from gpu_dra.devices.target import Target
from gpu_dra.devices.time_slice import SetTimeSlice
from gpu_dra.errors import PluginError
from gpu_dra.mps.folder import Settings

_VOLTA = (7, 0)
_MAX_MIB = 1 << 24


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """How one use of a device is set up."""

    steps: tuple[RecordedStep, ...] = ()
    edits: Edits = NO_EDITS
    terms: str = "no config"
    """Shares of one device must agree on this."""


def arrange(claim_uid: str, uses: Sequence[Use], site: Site) -> list[Arrangement]:
    """One for each use."""
    arrangements = [_arrange(claim_uid, use, uses, site) for use in uses]
    seen: dict[str, tuple[str, ...]] = {}
    for use, arrangement in zip(uses, arrangements, strict=True):
        sources = tuple(mount.host_path for mount in arrangement.edits.mounts)
        if seen.setdefault(use.result.request, sources) != sources:
            raise PluginError(
                f"request {use.result.request} has several MIG devices or shares under MPS, but a "
                "container can reach only one MPS daemon; "
                "give each device its own request and container"
            )
    return arrangements


def _arrange(claim_uid: str, use: Use, uses: Sequence[Use], site: Site) -> Arrangement:
    sharing = use.entry and config.sharing_of(use.entry.config)
    if not (use.entry and sharing):
        return Arrangement()
    if sharing.strategy == "MPS":
        group = [other for other in uses if other.entry is use.entry]
        return _with_mps(claim_uid, use, group, sharing.mps_config or MpsConfig(), site)
    if not (isinstance(sharing, GpuSharing) and sharing.interval):
        return Arrangement()  # A partition has no time slice of its own.
    return with_time_slice(claim_uid, use.device.gpu.uuid, sharing.interval)


def with_time_slice(claim_uid: str, gpu_uuid: str, interval: str) -> Arrangement:
    steps = (
        SetComputeMode(claim_uid, gpu_uuid, compute_mode.DEFAULT),
        SetTimeSlice(claim_uid, gpu_uuid, interval),
    )
    if interval == "Default":
        return Arrangement(steps)
    return Arrangement(steps, terms=f"time slice {interval}")


def _with_mps(
    claim_uid: str, use: Use, group: list[Use], mps: MpsConfig, site: Site
) -> Arrangement:
    """The GPUs of one config have one daemon. A partition needs its own, and so does a share."""
    assert use.entry
    limits = _memory_limits(use.entry, mps, group)
    together = [use] if use.is_part else [other for other in group if not other.is_part]
    devices = sorted((other.device for other in together), key=lambda device: device.gpu.uuid)
    if mps.multi_user and use.device.gpu.compute_capability < _VOLTA:
        problem = f"{use.device.name} is older than Volta; allowed: false"
        raise ConfigError(f"{use.entry.path}.sharing.mpsConfig.multiUser", problem)
    settings = Settings(
        mps.default_active_thread_percentage or None,  # The daemon does not take 0.
        tuple(limits[device.name] for device in devices),
        bool(mps.multi_user),
    )
    targets = tuple(map(Target.of, devices))
    join = JoinMps(claim_uid, targets[0].gpu_uuid, site.mps_root, site.boot_id, targets, settings)
    # So that a client that misses the daemon fails, and does not run without limits.
    exclusive = SetComputeMode(claim_uid, use.device.gpu.uuid, compute_mode.EXCLUSIVE)
    return Arrangement(
        (join,) if use.device.partition else (exclusive, join),
        join.edits + Edits(env=tuple(_share_limits(use))),
        f"MPS {msgspec.json.encode(settings).decode()}",
    )


def _memory_limits(entry: Entry, mps: MpsConfig, group: list[Use]) -> dict[str, int | None]:
    """In MiB by device name. A key is a UUID, or an index into the sorted UUIDs."""
    by_uuid = {use.device.uuid or use.device.name: use.device for use in group}
    keys = by_uuid | {str(index): by_uuid[uuid] for index, uuid in enumerate(sorted(by_uuid))}
    wished: dict[Allocatable, str | float | None]
    wished = dict.fromkeys(by_uuid.values(), mps.default_pinned_device_memory_limit)
    for key, limit in (mps.default_per_device_pinned_memory_limit or {}).items():
        if key not in keys:
            field = f"{entry.path}.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[{key!r}]"
            allowed = ", ".join(name for name in keys if not name.startswith("gpu-"))
            raise ConfigError(field, f"it is none of the config's devices; allowed: {allowed}")
        wished[keys[key]] = limit
    # A larger limit limits nothing, and could overflow in the daemon.
    return {
        device.name: None if limit is None else min(config.mebibytes(limit), _MAX_MIB)
        for device, limit in wished.items()
    }


def _share_limits(use: Use) -> Iterator[str]:
    """Each limit follows the most exact figure that the share names."""
    if unknown := sorted(name for name in use.amounts if not use.capacity.get(name)):
        raise PluginError(
            f"its share is in {unknown[0]!r}, which {use.device.name} no longer has, so its limits "
            "are unknown; delete the pod, so that its claim is allocated anew"
        )
    fractions = {name: Fraction(amount, use.capacity[name]) for name, amount in use.amounts.items()}
    memory = fractions.get("memory") or fractions.get("shares")
    if memory and "memory" in use.capacity:
        mib = max(1, int(memory * use.capacity["memory"]) >> 20)
        yield f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={mib}M"
    if compute := fractions.get("multiprocessors") or fractions.get("shares") or memory:
        yield f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={min(100, max(1, int(100 * compute)))}"
