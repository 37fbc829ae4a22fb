"""Which GPU is at which of NVML's indices, also while it does not answer."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from gpu_dra.devices.gpu import Gpu, Withheld, device_name
from gpu_dra.devices.scan import topology
from gpu_dra.devices.scan.reading import Answered, Failed, Reading
from gpu_dra.devices.vfio import function
from gpu_dra.devices.vfio.function import Function

Entry = Gpu | Withheld
_LENT = "it is passed through"
_UNANSWERED = "it has not answered yet"


class Roster(msgspec.Struct, frozen=True):
    entries: tuple[Entry, ...] = ()
    """In the order of the indices."""
    bound: tuple[str, ...] = ()
    """The PCI addresses that the driver had when the entries were made."""
    names: frozenset[str] = frozenset()
    """Of every GPU that was offered in this boot."""
    problem: str | None = None
    """Why the last scan found no driver."""
    links: frozenset[topology.Link] = frozenset()
    """All that were seen in this boot, so that groups stay as they are while a GPU is away."""
    away: tuple[Gpu, ...] = ()
    """Those that were passed through and have not been read since, as NVML last told of them."""
    left: tuple[Gpu, ...] = ()
    """Those that left the driver otherwise. Their faults count if VFIO gets them after all."""
    uuid_at: dict[str, str] = {}
    """By address, for the whole boot, and also of GPUs that are not offered."""
    lent: frozenset[str] = frozenset()
    """The addresses that VFIO has, or that are on their way to or from it."""
    kept_names: dict[str, str] = {}
    """By UUID. Claims name GPUs, and the driver gives one that comes back any free minor."""
    slots: tuple[str, ...] = ()
    """The address of each function of this boot. A place here is its number."""
    functions: tuple[Function, ...] = ()

    @property
    def gpus(self) -> list[Gpu]:
        return [entry for entry in self.entries if isinstance(entry, Gpu)]

    @property
    def known(self) -> dict[str, Gpu]:
        """By address, with those that NVML has had and now lacks."""
        return {gpu.pci_address: gpu for gpu in (*self.left, *self.away, *self.gpus)}

    @property
    def vanished(self) -> frozenset[str]:
        return self.names - {entry.name for entry in (*self.entries, *self.functions)}

    def without(self, excluded: frozenset[str]) -> Self:
        """For a roster from before a restart, when the settings may have been different."""
        entries = tuple(
            _unanswered(index) if excluded & {entry.uuid, entry.pci_address} else entry
            for index, entry in enumerate(self.entries)
        )
        names = frozenset(name for name in self.names if not function.is_named(name))
        return replace(self, entries=entries, names=names, functions=())

    def on(self, bound: Sequence[str]) -> Self:
        """A GPU that comes or goes shifts the indices of the others."""
        if tuple(bound) == self.bound:
            return self
        by_address = {entry.pci_address: entry for entry in self.entries}
        found = (by_address.get(address) or _unanswered(i) for i, address in enumerate(bound))
        entries = (replace(e, index=i) if isinstance(e, Gpu) else e for i, e in enumerate(found))
        left = (*self.left, *(gpu for gpu in self.gpus if gpu.pci_address not in bound))
        return replace(self, entries=tuple(entries), bound=tuple(bound), left=left)

    @property
    def addresses(self) -> list[str | None]:
        """By index. An entry that has not answered lacks its own."""
        return [*self.bound] or [entry.pci_address for entry in self.entries]

    def lending(self, addresses: Collection[str]) -> Self:
        """These are passed through, or on their way."""
        # One that had no driver for a while can keep its name only if no newcomer has taken it.
        late = {gpu.name: gpu for gpu in self.left if gpu.name in self.vanished}
        gone = [gpu for gpu in (*self.gpus, *late.values()) if gpu.pci_address in addresses]
        entries = tuple(
            _with_loan(entry, address, is_lent=address in addresses)
            for entry, address in zip(self.entries, self.addresses, strict=False)
        )
        return replace(
            self,
            entries=entries + self.entries[len(entries) :],
            names=self.names - {gpu.name for gpu in gone},
            away=(*self.away, *gone),
            left=tuple(gpu for gpu in self.left if gpu not in gone),
            lent=frozenset(addresses),
            kept_names=self.kept_names | {gpu.uuid: gpu.name for gpu in gone},
        )

    def after(self, readings: Sequence[Reading | None], links: Collection[topology.Link]) -> Self:
        groups = topology.groups(links := self.links.union(links))
        read = list(self._entries_after(readings))
        kept = self._names_for(dict(_names_by_minor(read)))
        entries = tuple(
            replace(e, nvlink_group=groups.get(e.pci_address), kept_name=kept.get(e.uuid))
            if isinstance(e, Gpu)
            else _renamed(e, kept)
            for e in read
        )
        gpus = {entry.pci_address: entry.name for entry in entries if isinstance(entry, Gpu)}
        uuids = {e.pci_address: e.uuid for e in entries if e.pci_address and e.uuid}
        return replace(
            self,
            entries=entries,
            names=self.names.union(gpus.values()),
            links=links,
            away=tuple(gpu for gpu in self.away if gpu.pci_address not in gpus),
            left=tuple(gpu for gpu in self.left if gpu.pci_address not in gpus),
            uuid_at=self.uuid_at | uuids,
            kept_names=kept,
        )

    def with_functions(self, slots: Sequence[str], functions: Sequence[Function]) -> Self:
        names = self.names | {found.name for found in functions}
        return replace(self, slots=tuple(slots), functions=tuple(functions), names=names)

    def _names_for(self, by_minor: Mapping[str, str]) -> dict[str, str]:
        """A newcomer whose minor's name is kept for another GPU gets a name that is free."""
        there = {*by_minor, *(gpu.uuid for gpu in self.away)}
        kept = {uuid: name for uuid, name in self.kept_names.items() if uuid in there}
        others = {uuid: name for uuid, name in by_minor.items() if uuid not in kept}
        for uuid, name in others.items():
            if name in kept.values():
                taken = {*kept.values(), *others.values()}
                kept[uuid] = next(n for n in map(device_name, itertools.count()) if n not in taken)
        return kept

    def _entries_after(self, readings: Sequence[Reading | None]) -> Iterator[Entry]:
        answered = {found.gpu.uuid for found in readings if isinstance(found, Answered)}
        for index, found in enumerate(readings):
            before = self.entries[index] if index < len(self.entries) else None
            if before is None or before.uuid in answered:
                before = _unanswered(index)
            if isinstance(found, Answered):
                yield found.gpu
            elif isinstance(found, Failed):
                address = self.bound[index] if index < len(self.bound) else None
                # One that comes back from VFIO broken is a GPU with a fault, like any other.
                back = (replace(g, index=index) for g in self.away if g.pci_address == address)
                before = next(back, before)
                yield (
                    before
                    if isinstance(before, Gpu)
                    else replace(before, reason=found.cause, pending=False)
                )
            else:
                yield found or before


def _names_by_minor(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    """With their UUIDs."""
    for entry in entries:
        if entry.uuid and not _goes_by_address(entry):
            yield entry.uuid, device_name(entry.minor) if isinstance(entry, Gpu) else entry.name


def _renamed(entry: Withheld, kept: Mapping[str, str]) -> Withheld:
    if entry.uuid and entry.uuid in kept and not _goes_by_address(entry):
        return replace(entry, name=kept[entry.uuid])
    return entry


def _goes_by_address(entry: Entry) -> bool:
    """One that is passed through has no minor to be named after."""
    return entry.name == entry.pci_address


def _unanswered(index: int) -> Withheld:
    return Withheld(f"NVML index {index}", _UNANSWERED, pending=True)


def _with_loan(entry: Entry, address: str | None, *, is_lent: bool) -> Entry:
    if is_lent:
        return Withheld(str(address), _LENT, entry.uuid, address)
    if isinstance(entry, Withheld) and entry.reason == _LENT:  # It is back, and is waited for.
        return replace(entry, reason=_UNANSWERED, pending=True)
    return entry
