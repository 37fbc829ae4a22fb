"""What a scan finds out about passthrough. None of it needs NVML."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from gpu_dra.devices import pci
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.scan.reading import Scope
from gpu_dra.devices.scan.roster import Roster
from gpu_dra.devices.vfio import function
from gpu_dra.devices.vfio.function import Function


def lent(addresses: Iterable[str | None], scope: Scope) -> set[str]:
    """Those that VFIO has, or that a claim's step is moving. The gate may be off by now."""
    return {
        address
        for address in filter(None, addresses)
        if scope.journal.change(function.uuid_of(address), function.JOURNAL_KEY)
        or function.is_vfio_driver(pci.driver(Path(scope.host_root), address))
    }


def with_functions(roster: Roster, scope: Scope) -> Roster:
    """A function keeps its number when another leaves the bus."""
    host = Path(scope.host_root)
    slots = list(dict.fromkeys([*roster.slots, *function.addresses(host)]))
    return roster.with_functions(
        slots,
        [
            replace(found, obstacle=found.obstacle or _obstacle(found, roster, scope))
            for found in function.read_all(host, slots)
        ],
    )


def _obstacle(found: Function, roster: Roster, scope: Scope) -> str | None:
    entry = dict(zip(roster.addresses, roster.entries, strict=False)).get(found.address)
    if {found.address, roster.uuid_at.get(found.address)} & scope.excluded:
        return "--exclude-gpus names it"
    if not found.is_on_nvidia or found.address in roster.lent or lent([found.address], scope):
        return None
    if roster.problem:
        return roster.problem
    if not isinstance(entry, Gpu):
        return entry.reason if entry and not entry.pending else function.UNREAD
    return "it is in MIG mode" if entry.layout.mode_is_foreign else None
