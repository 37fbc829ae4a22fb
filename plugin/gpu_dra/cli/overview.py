"""The node as its stored state shows it. These structs are the format of `status --json`."""

import os
import re
from collections.abc import Iterator, Mapping

import msgspec

from gpu_dra import quantity
from gpu_dra.boot import Boot
from gpu_dra.claims import drift, holdings, kubelet_state
from gpu_dra.claims.holdings import Holding
from gpu_dra.claims.kubelet_state import KubeletState, Listed
from gpu_dra.claims.ledger import Ledger
from gpu_dra.cli import standby
from gpu_dra.cli.settings import Settings
from gpu_dra.devices import allocatable
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.devices.device_plugin import DevicePlugin
from gpu_dra.devices.gpu import Withheld
from gpu_dra.devices.scan.health_store import StoredHealth
from gpu_dra.devices.scan.roster import Roster
from gpu_dra.kubelet.sockets import Presence
from gpu_dra.mps import health as mps


class Claim(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    uid: str
    state: str
    pods: list[str]
    admin_access: bool
    inherited: bool
    sharing: str | None
    share: dict[str, str] | None


class Device(msgspec.Struct, rename="camel"):
    name: str
    type: str
    gpu_uuid: str | None
    product_name: str | None = None
    profile: str | None = None
    health: str = "unknown"
    reason: str | None = None
    """Why it is not healthy, or not offered."""
    claims: list[Claim] = []


class Overview(msgspec.Struct, rename="camel"):
    plugin: str
    problems: list[str]
    devices: list[Device]


def read(settings: Settings, boot: Boot) -> Overview:
    stored, presence = StoredHealth(boot.folder), Presence.in_folder(settings.plugin_folder)
    roster = stored.roster()
    held = holdings.read(Ledger(boot.folder), roster.gpus)
    troubles = mps.troubles(settings.mps_folder, boot.id)
    troubles |= {one.device: drift.BROKEN for one in held if _lacks_spec(one)}
    taken = DevicePlugin(settings.kubelet_roots).taken(roster.gpus)
    devices = {device.name: device for device in _devices(roster, stored, troubles, taken)}
    listed = KubeletState(settings.kubelet_roots).claims()
    pod_names = kubelet_state.pod_names(settings.on_host("/var/log/pods"))
    for one in held:
        unscanned = Device(one.device, one.type, one.gpu_uuid, reason="the last scan lacks it")
        claim = _claim(one, listed.get(one.record.claim.uid), pod_names)
        devices.setdefault(one.device, unscanned).claims.append(claim)
    for device in devices.values():
        device.claims.sort(key=lambda claim: (claim.admin_access, claim.namespace, claim.name))
    rival = go_plugin(settings, presence)
    return Overview(
        "running" if presence.is_serving else "waiting" if presence.is_running else "not running",
        [problem for problem in (roster.problem, rival) if problem],
        sorted(devices.values(), key=_by_numbers),
    )


def go_plugin(settings: Settings, presence: Presence) -> str | None:
    if presence.rival:
        return f"NVIDIA's Go plugin is live at {presence.rival}"
    uid = standby.go_plugin_pod(settings.plugin_folder, KubeletState(settings.kubelet_roots))
    return uid and f"NVIDIA's Go plugin still has the pod with UID {uid} on this node"


def _devices(
    roster: Roster, stored: StoredHealth, troubles: Mapping[str, str], taken: Mapping[str, str]
) -> Iterator[Device]:
    for name in roster.vanished:
        kind = allocatable.type_of(name)
        yield Device(name, kind, None, health="unhealthy", reason="it is no longer on the bus")
    for found in roster.functions:
        known = roster.known.get(found.address)
        fault = known and stored.read(known.uuid).health.fault
        yield Device(
            found.name,
            "vfio",
            known.uuid if known else None,
            found.product_name or (known.product_name if known else None),
            health="unhealthy" if fault else "healthy",
            reason=fault.message if fault else found.obstacle and f"not offered: {found.obstacle}",
        )
    for gpu in roster.entries:
        if isinstance(gpu, Withheld):
            yield Device(gpu.name, "gpu", gpu.uuid, reason=f"not offered: {gpu.reason}")
            continue
        health = stored.read(gpu.uuid).health
        parts = (d for d in allocatable.of(gpu, dynamic=False) if d.partition)
        for device in (allocatable.Allocatable(gpu), *parts):
            fault, part = health.fault_in(device.slices), device.partition
            trouble = fault.message if fault else troubles.get(device.name)
            notes = [f"not offered: {taken[gpu.name]}"] if gpu.name in taken else []
            notes += () if part else allocatable.complaints(gpu)
            yield Device(
                device.name,
                "mig" if part else "gpu",
                gpu.uuid,
                gpu.product_name,
                part.name if part else None,
                "unhealthy" if trouble else "unknown" if roster.problem else "healthy",
                trouble or "; ".join(notes) or None,
            )


def _claim(one: Holding, listed: Listed | None, pod_names: Mapping[str, str]) -> Claim:
    """The kubelet knows the pods best, as it tells the plugin only of a claim's first."""
    record, share = one.record, one.share
    claim = listed.claim if listed else record.claim
    pod_uids = (listed.pod_uids or ()) if listed else record.pods
    return Claim(
        claim.namespace,
        claim.name,
        claim.uid,
        "prepared" if one.is_prepared else "unfinished",
        sorted(pod_names.get(uid) or record.pods.get(uid) or uid for uid in pod_uids),
        one.admin_access,
        record.is_inherited,
        one.sharing,
        None if share is None else {name: quantity.spell(n) for name, n in share.items()},
    )


def _lacks_spec(one: Holding) -> bool:
    specs = (step.file for step in one.record.steps if isinstance(step, WriteSpec))
    is_partition = one.type == "mig" and not one.admin_access
    return is_partition and one.is_prepared and not all(map(os.path.exists, specs))


def _by_numbers(device: Device) -> tuple[bool, list[int], str]:
    """A GPU, then its partitions by their place. The functions come last."""
    numbers = [int(number) for number in re.findall(r"\d+", device.name)]
    return device.type == "vfio", numbers[:1] + numbers[1:][-1:], device.name
