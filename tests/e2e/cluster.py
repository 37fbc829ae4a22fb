"""What the tests do to the real cluster that they run in."""

import contextlib
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from concurrent import futures
from pathlib import Path

from gpu_dra.cluster.api import RESOURCE_API, Api
from gpu_dra.mock.plugin import wait_for
from hack.cluster import images

SLICES = f"{RESOURCE_API}/resourceslices"
CHART = "deploy/chart"
CDI_ROOT = Path("/var/run/cdi")
KUBELET_ROOT = Path("/var/lib/kubelet")


def run(*command, text=None, statuses=(0,)):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode in statuses, done.stderr + done.stdout
    return done.stdout


kubectl = functools.partial(run, "kubectl")
helm = functools.partial(run, "helm")


def control(action, component):
    subprocess.run([sys.executable, "-m", "hack.cluster", action, component], check=True)


def admin_api():
    return Api(Path(os.environ["KUBECONFIG"]))


def request(name="gpu", *, cel=None, **fields):
    selectors = {"selectors": [{"cel": {"expression": cel}}]} if cel else {}
    return {"name": name, "exactly": {"deviceClassName": "gpu.nvidia.com", **selectors, **fields}}


def by_uuid(gpu, **fields):
    return request(cel=f"device.attributes['gpu.nvidia.com'].uuid == '{gpu['uuid']}'", **fields)


class Namespace:
    def __init__(self, name):
        self.name = name
        self.api = admin_api()
        self.pods = f"/api/v1/namespaces/{name}/pods"
        self.claims = f"{RESOURCE_API}/namespaces/{name}/resourceclaims"
        labels = {"resource.kubernetes.io/admin-access": "true"}
        self._create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
        wait_for(lambda: self.items(accounts), "the default service account", 120)

    def items(self, path):
        return self.api.request("GET", path, dict)["items"]

    def claim(self, name, *requests, **fields):
        spec = {"devices": {"requests": list(requests or [request()]), **fields}}
        return self._create(self.claims, {"metadata": {"name": name}, "spec": spec})

    def pod(self, name, claim=None, containers=None, alias="gpus", **container_fields):
        """`containers` maps names to the request that each uses, or to None for all.

        `alias` is the pod's name for the claim. See the kubelet fault in troubleshooting.md.
        """
        if claim is None:
            claim = self.claim(name)["metadata"]["name"]
        spec = {
            "terminationGracePeriodSeconds": 1,
            "resourceClaims": [{"name": alias, "resourceClaimName": claim}],
            "containers": [
                {
                    "name": container,
                    "image": images.WORKLOAD,
                    "imagePullPolicy": "Never",
                    "resources": {"claims": [{"name": alias, "request": uses}]},
                    **container_fields,
                }
                for container, uses in (containers or {"main": None}).items()
            ],
        }
        self._create(self.pods, {"metadata": {"name": name}, "spec": spec})
        return name

    def status(self, pod):
        return self.api.request("GET", f"{self.pods}/{pod}", dict)["status"]

    def health(self, pod):
        """As the kubelet shows it for the first container's devices."""
        [container] = self.status(pod)["containerStatuses"]
        statuses = container.get("allocatedResourcesStatus", [])
        return [device["health"] for status in statuses for device in status.get("resources", [])]

    def wait_running(self, *pods, seconds=60):
        for pod in pods:
            wait_for(lambda p=pod: self.status(p)["phase"] == "Running", f"pod {pod}", seconds)

    def wait_unschedulable(self, pod):
        def refused():
            conditions = self.status(pod).get("conditions", [])
            return any(condition.get("reason") == "Unschedulable" for condition in conditions)

        wait_for(refused, f"the scheduler to refuse {pod}")

    def run(self, pod, script, container="main"):
        return kubectl("exec", "-n", self.name, pod, "-c", container, "--", "sh", "-ec", script)

    def end_container(self, pod):
        """The shell can be killed with the container before it has ended."""
        kubectl("exec", "-n", self.name, pod, "--", "sh", "-c", "kill 1", statuses=(0, 137))

    def minors(self, pod, container="main"):
        listing = self.run(pod, "ls /dev", container)
        return sorted(map(int, re.findall(r"^nvidia(\d+)$", listing, re.MULTILINE)))

    def events(self, reason):
        events = self.items(f"/api/v1/namespaces/{self.name}/events")
        return [event["message"] for event in events if event["reason"] == reason]

    def delete(self, *pods, seconds=90):
        for pod in pods:
            self.api.request("DELETE", f"{self.pods}/{pod}", dict)

        def gone():
            return not {pod["metadata"]["name"] for pod in self.items(self.pods)} & set(pods)

        wait_for(gone, f"the pods {pods} to go", seconds)

    def empty(self):
        self.delete(*(pod["metadata"]["name"] for pod in self.items(self.pods)))
        self.api.request("DELETE", self.claims, dict)
        wait_for(lambda: not self.items(self.claims), "the claims to go", 120)

    def _create(self, path, body):
        return self.api.request("POST", path, dict, body=body)


@contextlib.contextmanager
def churning(space):
    """Pods come and go during the block. It gives a function that waits until some have."""
    done, finished = threading.Event(), []

    def churn(worker):
        for turn in itertools.count():
            pod = space.pod(f"pod-{worker}-{turn}")
            # A failed call would be retried only after a minute.
            space.wait_running(pod, seconds=30)
            space.delete(pod, seconds=30)
            finished.append(pod)
            if done.is_set():
                return

    def let_pods_pass():
        enough = len(finished) + 3
        wait_for(lambda: len(finished) >= enough or any(w.done() for w in workers), "pods", 60)

    with futures.ThreadPoolExecutor() as threads:
        workers = [threads.submit(churn, worker) for worker in range(4)]
        try:
            yield let_pods_pass
        finally:
            done.set()
    for worker in workers:
        worker.result()


def published(api):
    slices = api.request("GET", SLICES, dict)["items"]
    return {device["name"]: device for s in slices for device in s["spec"].get("devices") or []}


def service_account_kubeconfig(path):
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    token = kubectl("create", "token", "process-gpu-dra", "-n", "kube-system", "--duration=3h")
    config["users"][0]["user"] = {"token": token.strip()}
    path.write_text(json.dumps(config))
    return path


def claim_files():
    """Every file that belongs to some claim."""
    state = KUBELET_ROOT / "plugins/gpu.nvidia.com/state"
    records = [
        file for kind in ("claims", "holds/*", "metadata") for file in state.glob(f"*/{kind}/*")
    ]
    return [*records, *CDI_ROOT.glob("*claim*")]


def wait_registered(plugin, times=1):
    """A pod that comes earlier waits a minute for the kubelet's retry."""
    wait_for(lambda: plugin.log().count("registered with") >= times, "the kubelet's handshake")
