"""Ten times a full node: what one call costs then, and what memory and a restart do."""

import time
from collections.abc import Iterator
from pathlib import Path

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.mock import kubelet
from hack.benchmark import commands, running, workload
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims

_HELD = (0, workload.FULL_NODE, 10 * workload.FULL_NODE)
_SINGLE_CALLS = 50
_MIG_GPUS = 16


def measure(claims: Claims) -> Iterator[Figure]:
    for way, share in {"Admin access": "", "Shares": "256Mi"}.items():
        many = [
            claims.allocate(f"gpu-{n % 8}", admin_access=not share, share=share)
            for n in range(_HELD[-1])
        ]
        late = claims.allocate("gpu-0", share=share)
        yield from _grow(way, 8, running.SHARES if share else {}, claims, many, _HELD, late)
    # The late one joins a GPU that has MIG mode on in both cases.
    names = (f"gpu-{gpu}-mig-1g10gb-19-{at}" for gpu in range(_MIG_GPUS) for at in range(7))
    late, *many = map(claims.allocate, names)
    gates = {"FEATURE_GATES": "DynamicMIG=true"}
    yield from _grow("16 GPUs, DynamicMIG", _MIG_GPUS, gates, claims, many, (1, len(many)), late)


def _grow(
    way: str,
    gpus: int,
    settings: dict[str, str],
    claims: Claims,
    many: list[ClaimRef],
    counts: tuple[int, ...],
    late: ClaimRef,
) -> Iterator[Figure]:
    with (
        running.mock_node(gpus) as (node, command),
        running.plugin(command, claims, settings) as plugin,
    ):
        for before, count in zip((0, *counts), counts, strict=False):
            label = f"{way}, {count:,} held:"
            with kubelet.Kubelet(plugin.dra_socket) as client:
                calls = Calls(client)
                for at in range(before, count, workload.FULL_NODE):
                    calls.prepare(many[at : min(count, at + workload.FULL_NODE)])
                prepare, unprepare = calls.one_by_one([late] * _SINGLE_CALLS)
                yield f"{label} one prepare (ms)", prepare
                yield f"{label} one unprepare (ms)", unprepare
                for name, value in workload.footprint(plugin.dra_socket, client, 0):
                    yield f"{label} {name}", value
            yield f"{label} status (ms)", commands.on_node(plugin, node, "status")
            _list_as_the_kubelet_does(plugin.plugins_folder.parent, many[:count])
            plugin.stop()
            start = time.perf_counter()
            plugin.start()
            plugin.wait_listening()
            with kubelet.Kubelet(plugin.dra_socket) as client:
                Calls(client).prepare([late])
                yield f"{label} restart to first prepare (ms)", (time.perf_counter() - start) * 1000
                client.unprepare(late)


def _list_as_the_kubelet_does(root: Path, held: list[ClaimRef]) -> None:
    """Or the sweep would take them all for abandoned, and ask the API server about each."""
    (root / "dra_manager_state").write_text(" ".join(f'"{claim.uid}"' for claim in held))
