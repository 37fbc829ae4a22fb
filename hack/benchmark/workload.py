"""The calls that are timed, on a plugin that is already serving."""

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from gpu_dra import listeners
from gpu_dra.mock import kubelet
from hack.benchmark import running
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims

# The kubelet's default limit of pods on a node.
FULL_NODE = 110
_SINGLE_CALLS = 50
# One lap takes a quarter of a second, which one hiccup of the machine can fill.
_LAPS = 20


def start_and_measure(command: list[str], claims: Claims, idle_seconds: float) -> Iterator[Figure]:
    with running.plugin(command, claims) as plugin:
        yield "Process start to slices published (ms)", plugin.start_milliseconds
        yield from measure(plugin.dra_socket, plugin.cdi_root, claims, idle_seconds)


def measure(
    dra_socket: Path, cdi_root: Path, claims: Claims, idle_seconds: float
) -> Iterator[Figure]:
    devices = claims.published_devices()
    if not devices:
        sys.exit("The plugin has published no device for this node.")
    singles = [claims.allocate(d) for d in _cycled(devices, _SINGLE_CALLS)]
    few = [claims.allocate(device) for device in devices[:8]]
    # Admin access lets more claims be held than there are GPUs.
    many = [claims.allocate(d, admin_access=True) for d in _cycled(devices, FULL_NODE)]

    with kubelet.Kubelet(dra_socket) as client, contextlib.ExitStack() as finally_:
        # A plugin that goes on running must not be left holding GPUs.
        finally_.callback(client.unprepare, *singles, *few, *many)
        calls = Calls(client)
        prepare, unprepare = calls.one_by_one(singles * _LAPS)
        yield "One prepare (ms)", prepare
        yield "One unprepare (ms)", unprepare
        yield f"{len(few)} prepares at once (ms)", calls.prepare(few)
        yield f"{len(few)} unprepares at once (ms)", calls.unprepare(few)
        yield f"{FULL_NODE} prepares at once (ms)", calls.prepare(many)
        cdi_bytes = sum(file.stat().st_size for file in cdi_root.iterdir())
        yield f"One prepare with {FULL_NODE} held (ms)", calls.one_by_one(singles)[0]
        yield f"{FULL_NODE} unprepares at once (ms)", calls.unprepare(many)
        yield "Calls that failed and were sent again", calls.failures
        yield f"CDI specs for {FULL_NODE} claims (KiB)", cdi_bytes / 1024
        yield from footprint(dra_socket, client, idle_seconds)


def footprint(dra_socket: Path, client: kubelet.Kubelet, idle_seconds: float) -> Iterator[Figure]:
    process = Path(f"/proc/{listeners.process(dra_socket)}")
    yield "Resident memory (MiB)", _resident_kib(process) / 1024
    if idle_seconds:
        yield "CPU when idle (% of a core)", _idle_percent(process, client, idle_seconds)


def _cycled(devices: list[str], count: int) -> Iterator[str]:
    return itertools.islice(itertools.cycle(devices), count)


def _resident_kib(process: Path) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", (process / "status").read_text())[0])


def _idle_percent(process: Path, client: kubelet.Kubelet, seconds: float) -> float:
    def nanoseconds() -> dict[Path, int]:
        return {f: int(f.read_text().split()[0]) for f in process.glob("task/*/schedstat")}

    stream, before = client.watch_health(seconds=2 * seconds), nanoseconds()
    time.sleep(seconds)
    used = sum(total - before.get(thread, 0) for thread, total in nanoseconds().items())
    stream.cancel()
    return used / seconds / 1e7
