"""The commands that people wait for, each with the start of its process."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from gpu_dra.mock import MockNode, kubelet
from hack.benchmark import running, workload
from hack.benchmark.calls import Calls, Figure
from hack.benchmark.claims import Claims, gpu_config


def measure(claims: Claims) -> Iterator[Figure]:
    yield "--help (ms)", _milliseconds("--help")
    with (
        running.mock_node(8) as (node, command),
        running.plugin(command, claims) as plugin,
        kubelet.Kubelet(plugin.dra_socket) as client,
    ):
        yield "status with no claim (ms)", on_node(plugin, node, "status")
        count = workload.FULL_NODE
        Calls(client).prepare([claims.allocate("gpu-0", admin_access=True) for _ in range(count)])
        yield f"status with {count} held (ms)", on_node(plugin, node, "status")
        yield f"status --json with {count} held (ms)", on_node(plugin, node, "status", "--json")
        # It finds no kubelet here, and so it fails, after all of its checks.
        yield f"doctor with {count} held (ms)", on_node(plugin, node, "doctor", status=1)
    yield from _validate()


def on_node(plugin: running.Running, node: MockNode, *command: str, status: int = 0) -> float:
    place = f"--kubelet-plugins-directory-path={plugin.plugins_folder}", f"--mock={node.folder}"
    return _milliseconds(*command, *place, status=status)


def _validate() -> Iterator[Figure]:
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    mps = {"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}}
    spec = {"spec": {"devices": {"requests": [request], "config": [gpu_config(mps)]}}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "spec": spec}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "claims.yaml")
        for count in (1, 1000):
            documents = (head | {"metadata": {"name": f"claim-{n}"}} for n in range(count))
            file.write_text(yaml.safe_dump_all(documents))
            label = f"validate on {count:,} document{'s' * (count > 1)} (ms)"
            yield label, _milliseconds("validate", str(file))


def _milliseconds(*arguments: str, status: int = 0) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        done = subprocess.run([running.GPU_DRA, *arguments], capture_output=True, check=False)
        times.append((time.perf_counter() - start) * 1000)
        assert done.returncode == status, done.stderr
    return statistics.median(times)
