"""Which GPU is at which of NVML's indices, also while it does not answer."""

from collections.abc import Iterator, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from gpu_dra.devices.gpu import Gpu, Withheld
from gpu_dra.devices.reading import Answered, Failed, Reading

Entry = Gpu | Withheld


class Roster(msgspec.Struct, frozen=True):
    entries: tuple[Entry, ...] = ()
    """In the order of the indices."""
    bound: tuple[str, ...] = ()
    """The PCI addresses that the driver had when the entries were made."""
    names: frozenset[str] = frozenset()
    """Of every GPU that was offered in this boot."""
    problem: str | None = None
    """Why the last scan found no driver."""

    @property
    def gpus(self) -> list[Gpu]:
        return [entry for entry in self.entries if isinstance(entry, Gpu)]

    @property
    def vanished(self) -> frozenset[str]:
        return self.names - {entry.name for entry in self.entries}

    def without(self, excluded: frozenset[str]) -> Self:
        """For a roster from before a restart, when the settings may have been different."""
        entries = tuple(
            _unanswered(index) if excluded & {entry.uuid, entry.pci_address} else entry
            for index, entry in enumerate(self.entries)
        )
        return replace(self, entries=entries)

    def on(self, bound: Sequence[str]) -> Self:
        """A GPU that comes or goes shifts the indices of the others."""
        if tuple(bound) == self.bound:
            return self
        by_address = {entry.pci_address: entry for entry in self.entries}
        found = (by_address.get(address) or _unanswered(i) for i, address in enumerate(bound))
        entries = (replace(e, index=i) if isinstance(e, Gpu) else e for i, e in enumerate(found))
        return replace(self, entries=tuple(entries), bound=tuple(bound))

    def after(self, readings: Sequence[Reading | None]) -> Self:
        entries = tuple(self._entries_after(readings))
        names = self.names | {entry.name for entry in entries if isinstance(entry, Gpu)}
        return replace(self, entries=entries, names=names)

    def _entries_after(self, readings: Sequence[Reading | None]) -> Iterator[Entry]:
        answered = {found.gpu.uuid for found in readings if isinstance(found, Answered)}
        for index, found in enumerate(readings):
            before = self.entries[index] if index < len(self.entries) else None
            if before is None or before.uuid in answered:
                before = _unanswered(index)
            if isinstance(found, Answered):
                yield found.gpu
            elif isinstance(found, Failed):
                yield (
                    before
                    if isinstance(before, Gpu)
                    else replace(before, reason=found.cause, pending=False)
                )
            else:
                yield found or before


def _unanswered(index: int) -> Withheld:
    return Withheld(f"NVML index {index}", "it has not answered yet", pending=True)
