"""Logs how the node's GPUs differ from one snapshot to the next."""

from gpu_dra import log
from gpu_dra.devices import allocatable
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.snapshot import Snapshot


def log_between(before: Snapshot, after: Snapshot, excluded: frozenset[str]) -> None:
    known = {(found.name, found.obstacle) for found in before.functions}
    for found in after.functions:
        if found.obstacle and (found.name, found.obstacle) not in known:
            log.warning("a GPU is not offered for VFIO", device=found.name, reason=found.obstacle)
    if after.problem:
        log.error("no GPU is offered", error=after.problem)
        return
    away = {gpu.pci_address for gpu in after.away}
    for entry in after.found:
        if isinstance(entry, Gpu):
            _log_gpu(entry, before, after)
        elif entry not in before.found and entry.pci_address not in away:
            log.warning("a GPU is not offered", device=entry.name, reason=entry.reason)
    was, now = _static(before), _static(after)
    for name, uuid in now.items() - was.items():
        log.info("found a MIG device", device=name, uuid=uuid)
    for name in was.keys() - now.keys():
        log.info("a MIG device is gone", device=name)
    for name in sorted(after.vanished - before.vanished):
        log.error("a GPU has vanished", device=name)
    seen = {name for entry in after.found for name in (entry.uuid, entry.pci_address)}
    if (after.uuids, after.versions) != (before.uuids, before.versions) and (
        unmatched := excluded - seen
    ):
        log.warning("--exclude-gpus names GPUs not found here", gpus=",".join(sorted(unmatched)))


def _log_gpu(gpu: Gpu, before: Snapshot, after: Snapshot) -> None:
    earlier = before.gpus.get(gpu.name)
    if earlier is None or earlier.uuid != gpu.uuid:
        log.info("found a GPU", device=gpu.name, uuid=gpu.uuid, model=gpu.product_name)
    known = set(allocatable.complaints(earlier)) if earlier else set()
    for complaint in allocatable.complaints(gpu):
        if complaint not in known:
            log.warning("not all of a GPU is offered", device=gpu.name, reason=complaint)
    fault, earlier_fault = after.faults.get(gpu.name), before.faults.get(gpu.name)
    if fault and fault != earlier_fault:
        log.error("a GPU is unhealthy", device=gpu.name, uuid=gpu.uuid, error=fault.message)
    elif earlier_fault and not fault:
        log.info("a GPU is healthy again", device=gpu.name, uuid=gpu.uuid)


def _static(snapshot: Snapshot) -> dict[str, str]:
    parts = ((name, device.partition) for name, device in snapshot.devices.items())
    return {name: part.uuid for name, part in parts if part and part.uuid}
