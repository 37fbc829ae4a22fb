"""The MIG rows. They steer a mock node, so they are for gpu-dra alone."""

from collections.abc import Iterator
from concurrent import futures

from gpu_dra.mock import kubelet
from hack.benchmark import running, workload
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims

_BUSY_GPUS = 8
_SINGLE_CALLS = 50


def measure(claims: Claims, idle_seconds: float) -> Iterator[Figure]:
    small = [f"gpu-{gpu}-mig-1g10gb-19-{start}" for gpu in range(_BUSY_GPUS) for start in range(7)]
    many = [claims.allocate(device) for device in small]
    on_idle_gpu = [claims.allocate(f"gpu-{_BUSY_GPUS}") for _ in range(_SINGLE_CALLS)]
    for kind in ("static", "dynamic"):
        with running.mock_node(_BUSY_GPUS + 1) as (node, command):
            for gpu in node.show()["gpus"]:
                if kind == "static" and gpu["minor"] < _BUSY_GPUS:
                    node.mig(gpu["uuid"], *["1g.10gb"] * 7)
            gate = f"--feature-gates=DynamicMIG={kind == 'dynamic'}"
            with (
                running.plugin([*command, gate], claims) as plugin,
                kubelet.Kubelet(plugin.dra_socket) as client,
            ):
                calls, label = Calls(client), f"MIG, {kind}:"
                yield f"{label} process start to slices published (ms)", plugin.start_milliseconds
                prepare, unprepare = calls.one_by_one(many)
                yield f"{label} one prepare (ms)", prepare
                yield f"{label} one unprepare (ms)", unprepare
                yield f"{label} {len(many)} prepares at once (ms)", calls.prepare(many)
                for name, value in workload.footprint(plugin.dra_socket, client, idle_seconds):
                    yield f"{label} {name}", value
                yield f"{label} {len(many)} unprepares at once (ms)", calls.unprepare(many)
                if kind == "dynamic":
                    calls.prepare(many)
                    node.fault("nvmlGpuInstanceDestroy", delay=1)
                    with futures.ThreadPoolExecutor() as threads:
                        slow = threads.submit(calls.unprepare, many)
                        meanwhile = calls.one_by_one(on_idle_gpu)[0]
                    yield f"{label} the same, each destroy taking 1 s (ms)", slow.result()
                    yield f"{label} one prepare on an idle GPU meanwhile (ms)", meanwhile
                yield f"{label} calls that failed and were sent again", calls.failures
