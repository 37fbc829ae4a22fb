"""The node's state at each scrape, from the snapshot and the records. It takes no GPU's lock."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_dra import DRIVER_NAME
from gpu_dra.claims import holdings
from gpu_dra.claims.holdings import Holding
from gpu_dra.claims.lifecycle import Lifecycle
from gpu_dra.cluster.publisher import Publisher
from gpu_dra.devices.allocatable import gpu_name
from gpu_dra.devices.snapshot import UNSCANNED, Snapshot

_Series = Mapping[tuple[str, ...], float]


@dataclasses.dataclass(frozen=True, eq=False)
class State(Collector):
    lifecycle: Lifecycle
    publisher: Publisher
    registered: threading.Event
    preparing: Callable[[], set[str]]
    rivals: Callable[[], Mapping[str, bool]]

    def collect(self) -> Iterator[Metric]:
        snapshot, ledger = self.lifecycle.node.inventory.snapshot, self.lifecycle.ledger
        held = holdings.read(ledger, snapshot.gpus.values())
        yield from _devices(snapshot, held)
        yield from _claims(self.lifecycle.node.name, held)
        # Before and after, as a prepare may begin or end in between.
        busy = self.preparing()
        pending = len(ledger.unfinished_uids() - busy - self.preparing())
        for name, text, value in (
            ("undos_pending", "Claims whose undo has begun and not ended.", pending),
            ("driver_up", "Whether NVML works.", snapshot.versions is not None),
            ("slices_synced", "Whether the last sync succeeded.", self.publisher.is_published),
            ("registered", "Whether the kubelet has accepted us.", self.registered.is_set()),
        ):
            yield _gauge(f"gpu_dra_{name}", text, "", {(): value})
        rivals: _Series = {(kind,): is_there for kind, is_there in self.rivals().items()}
        yield _gauge("gpu_dra_rival_plugin", "Whether another plugin has GPUs.", "kind", rivals)


def _devices(snapshot: Snapshot, held: list[Holding]) -> Iterator[Metric]:
    """A partition that could be made has no series until a claim holds it."""
    existing = {name for name, device in snapshot.devices.items() if not device.is_on_demand}
    names = existing | {*snapshot.gpus, *snapshot.vanished, *(one.device for one in held)}
    uuids = {gpu_name(one.device): one.gpu_uuid for one in held} | dict(snapshot.uuids)
    uuids |= {found.name: found.uuid for found in snapshot.functions}
    there = {*snapshot.gpus, *(found.name for found in snapshot.functions)}
    # One that is passed through is not lost, though a claim with admin access may name it.
    away = {gpu.name for gpu in snapshot.away} - there
    health: _Series = {
        (name, uuids.get(gpu_name(name), "")): gpu_name(name) in there
        and name not in snapshot.faults
        for name in (names | there) - away
    }
    known = {} if snapshot is UNSCANNED else health
    yield _gauge("gpu_dra_device_healthy", "1 if well, 0 if not.", "device gpu_uuid", known)


def _claims(node_name: str, held: list[Holding]) -> Iterator[Metric]:
    kinds = collections.Counter(one.type for one in held if one.is_prepared)
    yield _gauge(
        "nvidia_dra_prepared_devices",
        "The devices of prepared claims.",
        "node driver device_type",
        {(node_name, DRIVER_NAME, kind): kinds[kind] for kind in ("gpu", "mig", "vfio", "unknown")},
    )
    yield _gauge(
        "gpu_dra_device_claim",
        "1 for each claim on a device.",
        "device gpu_uuid claim_namespace claim_name claim_uid admin_access",
        {
            (h.device, h.gpu_uuid, c.namespace, c.name, c.uid, str(h.admin_access).lower()): 1
            for h in held
            for c in [h.record.claim]
        },
    )


def _gauge(name: str, text: str, labels: str, series: _Series) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels.split())
    for values, value in sorted(series.items()):
        family.add_metric(values, value)
    return family
