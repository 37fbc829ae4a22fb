"""Counts what many nodes ask of one real API server. Run it with: make many-nodes."""

import argparse
import bisect
import collections
import contextlib
import datetime
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from gpu_dra.cluster import pool, watch
from gpu_dra.cluster.api import Api
from gpu_dra.mock import MockNode
from gpu_dra.mock.plugin import Plugin, wait_for
from hack.cluster import control, layout

_RETURN_SECONDS = watch.RETRY_SECONDS[1] + watch.RECHECK_SECONDS + 4


class Request(NamedTuple):
    at: float
    verb: str
    resource: str
    uri: str


def main() -> None:
    parser = argparse.ArgumentParser("python -m hack.many_nodes", description=__doc__)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument(
        "--idle", type=float, default=730, help="seconds; a resync comes within 720"
    )
    parser.add_argument("--feature-gates", default="")
    parser.add_argument("--outage", type=float, default=30, help="seconds")
    options = parser.parse_args()
    state, count = layout.State(Path(os.environ["GPU_DRA_CLUSTER"])), options.nodes
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        began, api = time.time(), Api(state.kubeconfig())
        plugins = [_node(folder / f"n{n}", state, api, options.feature_gates) for n in range(count)]
        for plugin in plugins:
            running.enter_context(plugin)
        wait_for(lambda: all("published" in plugin.log() for plugin in plugins), "the slices", 300)
        time.sleep(2)
        published = _slices(api)
        _print("Start", _since(began, state), count)

        began = time.time()
        time.sleep(options.idle)
        _print(f"Idle for {options.idle:g} s", idle := _since(began, state), count)

        for seconds in (0, options.outage):
            began = time.time()
            control.send(state, "stop", "apiserver")
            time.sleep(seconds)
            control.send(state, "start", "apiserver")
            down = time.time() - began
            time.sleep(_RETURN_SECONDS)
            _print(
                f"After {down:.0f} s without the API server", back := _since(began, state), count
            )
            if len({request.uri for request in back if request.verb == "list"}) != count:
                sys.exit("Not every node has come back.")

        if any(plugin.process.poll() is not None for plugin in plugins):
            sys.exit("A plugin has ended.")
        if {request.verb for request in idle} - {"watch", "list", "get", "dry run"}:
            sys.exit("An idle node wrote.")
        if _slices(Api(state.kubeconfig())) != published:
            sys.exit("A slice was rewritten.")


def _node(folder: Path, state: layout.State, api: Api, gates: str) -> Plugin:
    api.request("POST", "/api/v1/nodes", object, body={"metadata": {"name": folder.name}})
    MockNode.create(folder / "node", {"h100": 8})
    kubeconfig = state.kubeconfig(layout.AUDITED_USER)
    return Plugin(
        folder, kubeconfig, folder.name, f"--mock={folder}/node", f"--feature-gates={gates}"
    )


def _slices(api: Api) -> list[object]:
    return list(api.request("GET", pool.PATH, dict)["items"])


def _since(began: float, state: layout.State) -> list[Request]:
    requests = []
    for entry in map(json.loads, state.log("audit").read_text().splitlines()):
        at = datetime.datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp()
        if entry["stage"] == "RequestReceived" and at >= began:
            resource = entry.get("objectRef", {}).get("resource", entry["requestURI"])
            verb = "dry run" if "dryRun" in entry["requestURI"] else entry["verb"]
            requests.append(Request(at, verb, resource, entry["requestURI"]))
    return sorted(requests)


def _print(phase: str, requests: list[Request], nodes: int) -> None:
    times = [request.at for request in requests] or [0]
    peak = max(bisect.bisect(times, at + 1) - number for number, at in enumerate(times))
    print(
        f"{phase}: {len(requests) / nodes:.2f} requests for each node, "
        f"over {times[-1] - times[0]:.1f} s, with at most {peak} from all in one second"
    )
    kinds = collections.Counter(f"{request.verb} {request.resource}" for request in requests)
    for kind, count in sorted(kinds.items()):
        print(f"  {kind}: {count / nodes:.2f}")


main()
