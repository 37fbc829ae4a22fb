"""Logs how the node's GPUs differ from one snapshot to the next."""

from gpu_dra import log
from gpu_dra.devices.gpu import Withheld
from gpu_dra.devices.snapshot import Snapshot


def log_between(before: Snapshot, after: Snapshot, excluded: frozenset[str]) -> None:
    if after.problem:
        log.error("no GPU is offered", error=after.problem)
        return
    for entry in after.found:
        if entry in before.found:
            continue
        if isinstance(entry, Withheld):
            log.warning("a GPU is not offered", device=entry.name, reason=entry.reason)
        else:
            log.info("found a GPU", device=entry.name, uuid=entry.uuid, model=entry.product_name)
    for gpu in after.gpus.values():
        if (fault := after.fault(gpu)) and fault != before.fault(gpu):
            log.error("a GPU is unhealthy", device=gpu.name, uuid=gpu.uuid, error=fault.message)
        elif before.fault(gpu) and not fault:
            log.info("a GPU is healthy again", device=gpu.name, uuid=gpu.uuid)
    for name in sorted(after.vanished - before.vanished):
        log.error("a GPU has vanished", device=name)
    seen = {name for entry in after.found for name in (entry.uuid, entry.pci_address)}
    if after.found != before.found and (unmatched := excluded - seen):
        log.warning("--exclude-gpus names GPUs not found here", gpus=",".join(sorted(unmatched)))
