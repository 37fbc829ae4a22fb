"""From a pod's creation to Running, and from its deletion until it is gone. It needs a kubelet."""

import itertools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_dra import DRIVER_NAME
from gpu_dra.cluster.api import RESOURCE_API
from gpu_dra.mock.plugin import wait_for
from hack.benchmark import running
from hack.benchmark.calls import Figure
from hack.benchmark.claims import Claims, Json
from hack.cluster import images

# All shares fit on one GPU, as the 1.34 scheduler stops once a slice's first device is full.
_WAYS = {"8 pods": (8, ""), "50 pods on shares": (50, "512Mi")}
# The kubelet repeats a failed call after a minute or more.
_SECONDS = 600
_numbers = itertools.count()


def measure(command: list[str], claims: Claims) -> Iterator[Figure]:
    if not Path("/var/lib/kubelet/pods").is_dir():
        sys.exit("The pods rows need a kubelet.")
    for way, (count, share) in _WAYS.items():
        settings = running.SHARES if share else {}
        with running.plugin(command, claims, settings, under_kubelet=True) as plugin:
            pods = _Pods(claims, share)
            # The first pod waits for the registration and for the scheduler's caches.
            pods.start(1)
            pods.delete()
            yield f"{way}: creation to Running (ms)", pods.start(count)
            yield f"{way}: deletion to gone (ms)", pods.delete()
        shutil.rmtree(plugin.dra_socket.parent)  # Or the next plugin would inherit it.


class _Pods:
    def __init__(self, claims: Claims, share: str) -> None:
        self._api, self._name = claims.api, f"way-{next(_numbers)}"
        self._path = f"/api/v1/namespaces/{claims.namespace}/pods"
        self._resources = f"{RESOURCE_API}/namespaces/{claims.namespace}"
        ours = {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER_NAME}'"}}]}
        self._create(f"{RESOURCE_API}/deviceclasses", self._name, ours)
        capacity = {"capacity": {"requests": {"memory": share}}} if share else {}
        request = {"name": "gpu", "exactly": {"deviceClassName": self._name, **capacity}}
        template = {"spec": {"devices": {"requests": [request]}}}
        self._create(f"{self._resources}/resourceclaimtemplates", self._name, template)
        accounts = f"/api/v1/namespaces/{claims.namespace}/serviceaccounts"
        wait_for(lambda: self._items(accounts), "the service account")

    def start(self, count: int) -> float:
        container = {"name": "main", "image": images.WORKLOAD, "imagePullPolicy": "Never"}
        spec = {
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": self._name}],
            "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
        }

        def create() -> None:
            for _ in range(count):
                self._create(self._path, f"pod-{next(_numbers)}", spec)

        return self._until(count, create, lambda e: e["object"]["status"]["phase"] == "Running")

    def delete(self) -> float:
        milliseconds = self._until(
            len(self._items(self._path)),
            lambda: self._api.request("DELETE", self._path, object),
            lambda event: event["type"] == "DELETED",
        )
        wait_for(lambda: not self._items(f"{self._resources}/resourceclaims"), "the claims", 120)
        return milliseconds

    def _until(
        self, count: int, act: Callable[[], object], counts: Callable[[Json], bool]
    ) -> float:
        done: set[str] = set()
        with self._api.watch(self._path, Json, {"watch": "true"}, _SECONDS) as events:
            start = time.perf_counter()
            act()
            while len(done) < count:
                if counts(event := next(events)):
                    done.add(event["object"]["metadata"]["name"])
            return (time.perf_counter() - start) * 1000

    def _items(self, path: str) -> list[Json]:
        return list(self._api.request("GET", path, Json)["items"])

    def _create(self, path: str, name: str, spec: Json) -> None:
        self._api.request("POST", path, object, body={"metadata": {"name": name}, "spec": spec})
