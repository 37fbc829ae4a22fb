"""A fault's way to its taint in the API server, and the way back after a reset."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from hack.benchmark import running
from hack.benchmark.calls import Figure
from hack.benchmark.claims import Claims

_NODES = {"8 GPUs": (8, "false"), "16 GPUs under DynamicMIG": (16, "true")}


def measure(claims: Claims) -> Iterator[Figure]:
    for size, (gpus, is_dynamic) in _NODES.items():
        with (
            running.mock_node(gpus) as (node, command),
            running.plugin(command, claims, {"FEATURE_GATES": f"DynamicMIG={is_dynamic}"}),
        ):
            uuid = node.show()["gpus"][-1]["uuid"]
            for label, act, is_tainted in (
                ("XID to taint", partial(node.xid, uuid, 79), True),
                ("reset to no taint", partial(node.reset, uuid), False),
            ):
                yield f"{size}: {label} (ms)", _milliseconds(claims, act, is_tainted)


def _milliseconds(claims: Claims, act: Callable[[], None], is_tainted: bool) -> float:
    with claims.awaiting_slices(
        lambda found: any("taints" in d for d in found) == is_tainted
    ) as wait:
        start = time.perf_counter()
        act()
        wait()
        return (time.perf_counter() - start) * 1000
