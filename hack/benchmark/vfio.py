"""The rows for passthrough and for metadata, on a board with NVLink."""

from collections.abc import Iterator

from gpu_dra.mock import kubelet
from hack.benchmark import running
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims

_GPUS = 8
_WAYS = {"Metadata": ("DeviceMetadata", "gpu-"), "VFIO": ("PassthroughSupport", "gpu-vfio-")}


def measure(claims: Claims) -> Iterator[Figure]:
    for way, (gate, prefix) in _WAYS.items():
        with (
            running.mock_node(board="nvswitch") as (_, command),
            running.plugin(command, claims, {"FEATURE_GATES": f"{gate}=true"}) as plugin,
            kubelet.Kubelet(plugin.dra_socket) as client,
        ):
            yield f"{way}: process start to slices published (ms)", plugin.start_milliseconds
            calls, many = Calls(client), [claims.allocate(f"{prefix}{n}") for n in range(_GPUS)]
            prepare, unprepare = calls.one_by_one(many)
            yield f"{way}: one prepare (ms)", prepare
            yield f"{way}: one unprepare (ms)", unprepare
            yield f"{way}: {_GPUS} prepares at once (ms)", calls.prepare(many)
            yield f"{way}: {_GPUS} unprepares at once (ms)", calls.unprepare(many)
            yield f"{way}: calls that failed and were sent again", calls.failures
