"""Puts a claim's devices under MPS daemons, with limits."""

import hashlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import msgspec

from gpu_cdi.spec import Edits
from gpu_dra.claims import config
from gpu_dra.claims.config import ConfigError, MpsConfig
from gpu_dra.claims.demand import Demand, Need, Use
from gpu_dra.claims.precedence import Entry
from gpu_dra.deadline import Deadline
from gpu_dra.devices import compute_mode
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.step import GpuStep, Node
from gpu_dra.devices.target import Target
from gpu_dra.errors import PluginError
from gpu_dra.mps import protocol
from gpu_dra.mps.folder import DaemonFolder, Settings, Wish

_VOLTA = (7, 0)
_MAX_MIB = 1 << 24
# For a supervisor that is starting. The GPU is locked meanwhile, so not the whole call.
SUPERVISOR_SECONDS = 10.0


def needs(demand: Demand) -> Iterator[Need]:
    mounts: dict[str, object] = {}
    for use in demand.owned:
        need = _need(demand, use)
        if mounts.setdefault(use.result.request, need.edits.mounts) != need.edits.mounts:
            raise PluginError(
                f"request {use.result.request} has several MIG devices or shares under MPS, but a "
                "container can reach only one MPS daemon; "
                "give each device its own request and container"
            )
        yield need


class JoinMps(GpuStep, frozen=True, tag="mps"):
    """It stands in the journal of the first target's GPU."""

    root: str
    boot_id: str
    targets: tuple[Target, ...]
    settings: Settings

    @property
    def key(self) -> str:
        return f"mps-{self._folder.path.name}"

    @property
    def edits(self) -> Edits:
        return self._folder.client_edits

    def sharing_of(self, device: str, gpu_uuid: str) -> str | None:
        return "MPS" if any(target.name == device for target in self.targets) else None

    def apply(self, node: Node, deadline: Deadline) -> None:
        names = tuple(target.name for target in self.targets)
        uuids = tuple(
            target.require_instance(node, deadline)[1].uuid if target.place else target.gpu_uuid
            for target in self.targets
        )
        self.enter(node, "")
        self._folder.set_wish(Wish(self.boot_id, names, uuids, self.settings))
        try:
            waiting = Deadline.after(min(SUPERVISOR_SECONDS, deadline.remaining()))
            waiting.retry(lambda: self._sync(deadline, is_wanted=True))
        except PluginError as error:
            raise PluginError(f"cannot start MPS on {', '.join(names)}: {error}") from error

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        self._folder.set_wish(None)
        try:
            self._sync(deadline, is_wanted=False)
        except protocol.NoSupervisorError:
            # Daemons end with the supervisor's container, and a pod must not wait for a new one.
            if self._folder.is_running():
                raise
            self._folder.remove()

    @property
    def _folder(self) -> DaemonFolder:
        """Named for the devices and not the claim, so that the shares of a device meet in it."""
        parts = [self.boot_id, *(f"{target.gpu_uuid}/{target.name}" for target in self.targets)]
        digest = hashlib.sha256(" ".join(parts).encode()).hexdigest()
        return DaemonFolder(Path(self.root, digest[:16]))

    def _sync(self, deadline: Deadline, *, is_wanted: bool) -> None:
        daemon_id = self._folder.path.name
        protocol.sync(Path(self.root), daemon_id, deadline.remaining(), is_wanted=is_wanted)


def _need(demand: Demand, use: Use) -> Need:
    """The GPUs of one config have one daemon. A partition needs its own, and so does a share."""
    if not (use.entry and use.sharing and use.sharing.strategy == "MPS"):
        return Need(use.result)
    mps, uid, site = use.sharing.mps_config or MpsConfig(), demand.claim.uid, demand.site
    group = [other for other in demand.uses if other.entry is use.entry]
    limits = _memory_limits(use.entry, mps, group)
    together = [use] if _is_part(use) else [other for other in group if not _is_part(other)]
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
    join = JoinMps(uid, targets[0].gpu_uuid, site.mps_root, site.boot_id, targets, settings)
    # So that a client that misses the daemon fails, and does not run without limits.
    exclusive = compute_mode.SetComputeMode(uid, use.device.gpu.uuid, compute_mode.EXCLUSIVE)
    return Need(
        use.result,
        (join,) if use.device.partition else (exclusive, join),
        edits=join.edits + Edits(env=tuple(_share_limits(use))),
        terms=f"MPS {msgspec.json.encode(settings).decode()}",
    )


def _is_part(use: Use) -> bool:
    return bool(use.device.partition or use.result.share_id)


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
