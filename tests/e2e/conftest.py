"""These tests run inside the real cluster, by `make e2e`."""

import os
import uuid

import pytest

from gpu_dra.mock import MockNode
from gpu_dra.mock.plugin import Plugin, wait_for
from tests.e2e import cluster


@pytest.fixture(scope="session", autouse=True)
def kubeconfig(tmp_path_factory):
    """The plugin's own service account, so that the tests also prove the RBAC."""
    if "GPU_DRA_CLUSTER" not in os.environ:
        pytest.fail("these tests need the test cluster: run make e2e", pytrace=False)
    parts = ("--show-only=templates/rbac.yaml", "--show-only=templates/device-classes.yaml")
    manifests = cluster.helm("template", "process", cluster.CHART, "-n", "kube-system", *parts)
    cluster.kubectl("apply", "-f", "-", text=manifests)
    return cluster.service_account_kubeconfig(tmp_path_factory.mktemp("account") / "kubeconfig")


@pytest.fixture
def node(tmp_path):
    return MockNode.create(tmp_path / "node", {"h100": 6, "l40s": 2})


@pytest.fixture
def api():
    return cluster.admin_api()


@pytest.fixture
def new_plugin(node, kubeconfig, tmp_path):
    def new(*flags, **options):
        return Plugin(
            cluster.KUBELET_ROOT,
            kubeconfig,
            os.environ["NODE_NAME"],
            *("--mock", str(node.folder), *flags),
            cdi_root=cluster.CDI_ROOT,
            **options,
        )

    return new


@pytest.fixture
def plugin(new_plugin, node, api, request):
    """Its flags are the fixture's indirect parameter."""
    with new_plugin(*getattr(request, "param", ())) as plugin:
        uuids = {gpu["uuid"] for gpu in node.show()["gpus"]}

        def is_published():
            found = [device["attributes"] for device in cluster.published(api).values()]
            gpus = (a for a in found if a["type"]["string"] != "vfio")
            return {(a.get("parentUUID") or a["uuid"])["string"] for a in gpus} == uuids

        wait_for(is_published, "the slice")
        cluster.wait_registered(plugin)
        yield plugin
        print(plugin.log())


@pytest.fixture
def space(plugin):
    """Every test ends by deleting its pods and checking that nothing of them is left."""
    space = cluster.Namespace(f"test-{uuid.uuid4().hex[:8]}")
    yield space
    print(cluster.kubectl("get", "events", "-n", space.name))
    space.empty()
    assert cluster.claim_files() == []
