"""Which claim has which device, for people and for metrics. Records are replaced whole."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu_dra.claims.ledger import Ledger
from gpu_dra.claims.record import Record
from gpu_dra.devices.allocatable import type_of
from gpu_dra.devices.gpu import Gpu


class Holding(NamedTuple):
    device: str
    gpu_uuid: str
    record: Record
    is_prepared: bool
    """If not, it is being prepared or undone."""
    admin_access: bool = False

    @property
    def type(self) -> str:
        return type_of(self.device)

    @property
    def share(self) -> dict[str, int] | None:
        shares = [p.share.amounts for p in self.record.parts if p.device == self.device and p.share]
        names = {name for amounts in shares for name in amounts}
        return {n: sum(a.get(n, 0) for a in shares) for n in sorted(names)} if shares else None

    @property
    def sharing(self) -> str | None:
        found = (step.sharing_of(self.device, self.gpu_uuid) for step in self.record.steps)
        return None if self.admin_access else next(filter(None, found), None)


def read(ledger: Ledger, gpus: Iterable[Gpu]) -> list[Holding]:
    names, prepared = {gpu.uuid: gpu.name for gpu in gpus}, ledger.prepared_uids()
    return [
        Holding(device, uuid, record, uid in prepared, is_admin)
        for uid in sorted(ledger.uids())
        for record in [ledger.read_or_blank(uid)]
        for device, uuid, is_admin in dict.fromkeys(_devices(ledger, record, names))
    ]


def _devices(
    ledger: Ledger, record: Record, names: dict[str, str]
) -> Iterator[tuple[str, str, bool]]:
    yield from ((grant.device, grant.gpu_uuid, grant.admin_access) for grant in record.grants)
    if not record.grants:  # It was rebuilt, or cannot be read.
        first = {part.device: part.gpu_uuid for part in reversed(record.parts)}
        yield from ((device, uuid, False) for device, uuid in first.items())
        whole = ledger.gpus_held_by(record.claim.uid) - {part.gpu_uuid for part in record.parts}
        yield from ((names.get(uuid, uuid), uuid, False) for uuid in sorted(whole))
