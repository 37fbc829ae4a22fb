"""The image and the chart, with the plugin as a pod. `make e2e` builds the image first."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
import yaml

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cluster.api import Api, StatusError
from gpu_dra.mock import MockNode
from gpu_dra.mock.plugin import wait_for
from hack.cluster import images
from tests import go_plugin, mig, observe, scenarios, sharing
from tests.e2e import cluster
from tests.e2e.cluster import helm, kubectl

PLUGIN = ("-n", "gpu-dra", "daemonset/gpu-dra-kubelet-plugin")
FOLDER = cluster.KUBELET_ROOT / "plugins/gpu.nvidia.com"
ALL_FEATURES = ",".join(f"featureGates.{gate}=true" for gate in sorted(scenarios.GATES))
NODE = os.environ.get("NODE_NAME")


def deploy(*settings):
    flags = [f"--set={setting}" for setting in ("mockGPUs=nvswitch", *settings)]
    place = ("-n", "gpu-dra", "--create-namespace")
    helm("upgrade", "--install", "gpu-dra", cluster.CHART, *place, *flags)
    kubectl("rollout", "status", *PLUGIN, "--timeout=2m")
    wait_for(lambda: len(pods("kubelet-plugin")) == 1, "the old pod to go", 90)


def pods(component):
    selector = f"app.kubernetes.io/component={component}"
    return json.loads(kubectl("get", "pods", "-n", "gpu-dra", "-l", selector, "-ojson"))["items"]


def gpu_dra(*arguments):
    return kubectl("exec", *PLUGIN, "--", "gpu-dra", *arguments)


def sockets():
    return list(cluster.KUBELET_ROOT.glob("plugins*/**/*.sock"))


@pytest.fixture(scope="module", autouse=True)
def release():
    """Its end is a test too: uninstalling leaves no socket and no slice."""
    cluster.run("ctr", "-n", "k8s.io", "images", "import", "--local", "build/image.tar")
    classes = kubectl(
        "get", "deviceclasses", "gpu.nvidia.com", "mig.nvidia.com", "vfio.gpu.nvidia.com", "-ojson"
    )
    kubectl("delete", "-f", "-", text=classes)
    deploy()
    yield
    assert sockets()
    helm("uninstall", "gpu-dra", "-n", "gpu-dra", "--wait")
    wait_for(lambda: not (pods("kubelet-plugin") or pods("mps")), "the pods to go", 90)
    assert sockets() == []
    wait_for(
        lambda: not cluster.admin_api().request("GET", cluster.SLICES, dict)["items"], "it", 90
    )
    kubectl("create", "-f", "-", text=classes)


@pytest.fixture
def plugin():
    """In place of the process that other tests start."""
    yield
    print(kubectl("logs", *PLUGIN))


@pytest.fixture
def node():
    return MockNode(FOLDER / "mock/nvswitch")


@pytest.fixture
def account(tmp_path):
    """A client with the very token that the plugin's pod has."""
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    config["users"][0]["user"] = {"token": kubectl("exec", *PLUGIN, "--", "cat", token)}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    return Api(tmp_path / "kubeconfig")


@pytest.mark.any_gates
def test_status_doctor_and_metrics_show_a_running_pod(space):
    space.wait_running(space.pod("trainer"))
    [line] = [line for line in gpu_dra("status").splitlines() if "trainer" in line]
    assert line.split()[-2:] == [f"{space.name}/trainer", "trainer"]
    assert "Failures: 0." in gpu_dra("doctor")
    [pod] = pods("kubelet-plugin")
    found = observe.metrics(f"http://{pod['status']['podIP']}:8080/metrics")
    assert [name for name in found if 'claim_name="trainer"' in name]


def test_the_image_needs_to_compile_nothing_and_has_no_pip():
    verbose = ("exec", *PLUGIN, "--", "sh", "-c", "python -v -c 'import gpu_dra.cli.daemon' 2>&1")
    loads = [line for line in kubectl(*verbose).splitlines() if "# code object from" in line]
    assert loads
    assert [line for line in loads if ".pyc" not in line] == []
    assert "pip" not in kubectl("exec", *PLUGIN, "--", "ls", "/opt/gpu-dra/bin")


class TestConfinement:
    def slice_of(self, node, driver="gpu.nvidia.com", **changes):
        pool = {"name": node, "generation": 0, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool} | changes
        name = spec.pop("name", f"fffff-gpu.nvidia.com-{node}")
        return {"metadata": {"name": name}, "spec": {k: v for k, v in spec.items() if v}}

    def denied(self, account, method, path, body=None):
        with pytest.raises(StatusError, match=r"403: .*(forbidden|denied request)"):
            account.request(method, path, dict, body=body)

    def test_it_writes_only_its_own_slices(self, account, api):
        account.request("POST", cluster.SLICES, dict, body=self.slice_of(NODE))
        for body in (
            self.slice_of("other"),
            self.slice_of(NODE, driver="nic.example.com"),
            self.slice_of(NODE, name="00000-gpu.nvidia.com-other"),
            self.slice_of(NODE, nodeName=None, allNodes=True),
            self.slice_of("other", nodeName=NODE, name=f"eeeee-gpu.nvidia.com-{NODE}"),
        ):
            self.denied(account, "POST", cluster.SLICES, body)
        theirs = api.request("POST", cluster.SLICES, dict, body=self.slice_of("other"))
        path = f"{cluster.SLICES}/{theirs['metadata']['name']}"
        try:
            self.denied(account, "PUT", path, theirs)
            self.denied(account, "DELETE", path)
        finally:
            api.request("DELETE", path, dict)

    def test_it_reads_no_secret_and_no_pod(self, account):
        for path in ("secrets", "namespaces/gpu-dra/secrets", "pods", "configmaps"):
            self.denied(account, "GET", f"/api/v1/{path}")

    def test_it_deletes_only_its_own_nodes_mps_daemons(self, account, api):
        path = "/apis/apps/v1/namespaces/gpu-dra/deployments"
        for name, node in (("mps-control-daemon-x", "other"), ("database", NODE)):
            api.request("POST", path, dict, body=deployment(name, node, replicas=0))
            self.denied(account, "DELETE", f"{path}/{name}")

    def test_its_events_are_about_its_own_node(self, account):
        def event(node):
            about = {"kind": "Node", "name": node}
            return {"metadata": {"generateName": "e-"}, "involvedObject": about}

        account.request("POST", "/api/v1/namespaces/default/events", dict, body=event(NODE))
        self.denied(account, "POST", "/api/v1/namespaces/default/events", event("other"))


def deployment(name, node, replicas):
    labels, container = {"app": "mps"}, {"name": "main", "image": images.WORKLOAD}
    pod = {"nodeName": node, "containers": [container | {"imagePullPolicy": "Never"}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return {"metadata": {"name": name}, "spec": spec}


def test_an_upgrade_fails_no_pod_start_and_restarts_no_workload(space):
    space.claim("mps", config=[sharing.mps()])
    space.wait_running(space.pod("plain"), space.pod("mps", "mps"))

    def survivors():
        statuses = [space.status(pod) for pod in ("plain", "mps")] + [pods("mps")[0]["status"]]
        daemons = map(sharing.pid, sharing.daemons(cluster.KUBELET_ROOT))
        return [status["containerStatuses"][0]["containerID"] for status in statuses], [*daemons]

    before, seen = survivors(), set()
    with cluster.churning(space) as let_pods_pass:
        for settings in ("logVerbosity=5,loggingFormat=json", "logVerbosity=0"):
            seen.add(pods("kubelet-plugin")[0]["metadata"]["uid"])
            let_pods_pass()
            deploy(settings)
        let_pods_pass()
    assert len(seen | {pods("kubelet-plugin")[0]["metadata"]["uid"]}) == 3
    assert (space.events("FailedPrepareDynamicResources"), survivors()) == ([], before)


def test_a_running_pod_of_the_go_plugin_is_inherited_and_released(space, node, api):
    """Its claim is prepared by this plugin first, whose state then gives way to a checkpoint."""
    space.claim("old", cluster.by_uuid(mig.gpu(node)))
    space.wait_running(space.pod("old", "old"))
    metadata = space.items(space.claims)[0]["metadata"]
    go = go_plugin.GoPlugin(node, FOLDER, cluster.CDI_ROOT, NODE)
    claim = ClaimRef(metadata["uid"])
    folder, path = go.mps_folder(claim), "/apis/apps/v1/namespaces/gpu-dra/deployments"
    cluster.run("mount", "-t", "tmpfs", "shm", folder / "shm")
    api.request("POST", path, dict, body=deployment(f"mps-control-daemon-{folder.name}", NODE, 1))
    with go_plugin.listening(FOLDER / "dra.sock"):
        wait_for(lambda: "is removed" in kubectl("logs", *PLUGIN), "it to step down", 90)
        for file in cluster.claim_files():
            file.unlink()
        go.prepare("gpu-0", claim=claim, applied={"mpsControlDaemonID": folder.name})
        go.set_gpu("gpu-0", computeMode="exclusiveProcess")
    wait_for(lambda: "registered with" in kubectl("logs", *PLUGIN), "its turn")

    assert f"{space.name}/old (inherited) old" in " ".join(gpu_dra("status").split())
    space.end_container("old")
    wait_for(lambda: space.status("old")["containerStatuses"][0]["restartCount"], "a restart")
    wait_for(lambda: space.status("old")["containerStatuses"][0]["ready"], "the new container")
    assert space.minors("old") == [0]
    space.delete("old")
    assert not [d for d in space.items(path) if folder.name in d["metadata"]["name"]]
    assert (folder.exists(), go.listed(), mig.gpu(node)["computeMode"]) == (False, set(), "default")


@pytest.fixture(scope="module")
def deploy_once():
    return functools.lru_cache(maxsize=1)(deploy)


def needs(file):
    text = file.read_text()
    settings = ["consumableShares=memory"] * ("consumableShares" in text)
    return (ALL_FEATURES, *settings)


PRINTS = {
    "topology": (r"GPU \d: NVIDIA H100", 2),
    "vfio": (r"(?m)^/dev/vfio/(\d+|vfio)$", 2),
    "metadata": (r'"string": "NVIDIA H100', 1),
}
EXAMPLES = sorted(Path("deploy/examples").glob("*.yaml"), key=lambda file: (needs(file), file))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_an_example_runs(space, file, deploy_once):
    deploy_once(*needs(file))
    kubectl("apply", "-n", space.name, "-f", file)
    for pod in (doc for doc in yaml.safe_load_all(file.read_text()) if doc["kind"] == "Pod"):
        name = pod["metadata"]["name"]
        wait_for(lambda n=name: space.status(n)["phase"] == "Succeeded", name, 60)
        for container in pod["spec"]["containers"]:
            printed = kubectl("logs", "-n", space.name, name, "-c", container["name"])
            pattern, count = PRINTS.get(file.stem, (r"GPU \d: NVIDIA H100", 1))
            assert len(re.findall(pattern, printed)) == count, printed
    kubectl("delete", "-n", space.name, "-f", file)
