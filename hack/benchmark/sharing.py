"""The rows for each way of sharing. They are for gpu-dra alone."""

from collections.abc import Iterator

from gpu_dra.mock import kubelet
from gpu_dra.mock.plugin import MpsSupervisor
from hack.benchmark import running, workload
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims, Json

_GPUS = 8
_SINGLE_CALLS = 16
_TIME_SLICE: Json = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
_MPS: Json = {
    "strategy": "MPS",
    "mpsConfig": {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi"},
}
# The config, the share of memory, and how many claims come at once.
_WAYS = {
    "Time-slicing": (_TIME_SLICE, "", _GPUS),
    "MPS": (_MPS, "", _GPUS),
    "Shares": (None, "4Gi", workload.FULL_NODE),
    "Shares under MPS": (_MPS, "4Gi", workload.FULL_NODE),
}


def measure(claims: Claims) -> Iterator[Figure]:
    with (
        running.mock_node(_GPUS) as (node, command),
        running.plugin(command, claims, running.SHARES) as plugin,
        MpsSupervisor(plugin.plugins_folder.parent, f"--mock={node.folder}") as supervisor,
        kubelet.Kubelet(plugin.dra_socket) as client,
    ):
        supervisor.wait_serving()
        calls = Calls(client)
        for way, (sharing, share, count) in _WAYS.items():
            devices = (f"gpu-{n % _GPUS}" for n in range(count))
            many = [claims.allocate(d, sharing=sharing, share=share) for d in devices]
            prepare, unprepare = calls.one_by_one(many[:_SINGLE_CALLS])
            yield f"{way}: one prepare (ms)", prepare
            yield f"{way}: one unprepare (ms)", unprepare
            yield f"{way}: {count} prepares at once (ms)", calls.prepare(many)
            if share:
                late = [claims.allocate("gpu-0", sharing=sharing, share=share)] * _SINGLE_CALLS
                yield f"{way}: one prepare with {count} held (ms)", calls.one_by_one(late)[0]
            yield f"{way}: {count} unprepares at once (ms)", calls.unprepare(many)
        yield "Sharing: calls that failed and were sent again", calls.failures
