import pytest

from gpu_dra.cluster import pool
from gpu_dra.cluster.api import Api


@pytest.fixture
def api(server):
    return Api(server.kubeconfig)


@pytest.fixture
def owner(server):
    uid = server.store.get(f"/api/v1/nodes/{server.node_name}")["metadata"]["uid"]
    return pool.Owner("v1", "Node", server.node_name, uid, controller=True)
