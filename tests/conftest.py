import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

from gpu_dra.devices.scan import session
from gpu_dra.mock import MockNode
from gpu_dra.mock.api_server import ApiServer
from gpu_dra.mock.plugin import Plugin
from tests import sharing
from tests.rig import NODE_NAME, Rig

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.api_contract", "tests.e2e.cluster")


@pytest.fixture
def folder():
    """Shorter than pytest's own, which leaves no room for a socket's name."""
    path = Path(tempfile.mkdtemp(prefix="gd", dir="/tmp"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def node(folder):
    return MockNode.create(folder / "node", {"h100": 4})


@pytest.fixture
def uuids(node):
    return {f"gpu-{gpu['minor']}": gpu["uuid"] for gpu in node.show()["gpus"]}


@pytest.fixture
def new_rig(folder, node, monkeypatch):
    monkeypatch.setattr(session, "_EVENT_SECONDS", 0.01)
    rigs = []

    def new(node=node, **settings):
        rigs.append(Rig(folder, node, **settings))
        return rigs[-1]

    yield new
    for rig in rigs:
        rig.node.clear_faults()
        rig.stop()


@pytest.fixture
def rig(new_rig):
    return new_rig()


@pytest.fixture
def supervisor(folder, node):
    with sharing.supervisor(folder, node) as running:
        yield running


@pytest.fixture
def server(folder):
    with ApiServer(folder, NODE_NAME) as server:
        yield server


@pytest.fixture
def new_plugin(folder, node, server):
    def new(*flags, **options):
        flags = ("--mock", str(node.folder), *flags)
        return Plugin(folder, server.kubeconfig, NODE_NAME, *flags, **options)

    return new


@pytest.fixture
def plugin(new_plugin):
    with new_plugin() as plugin:
        yield plugin
        print(plugin.log())


@pytest.fixture
def kubelet(plugin):
    with plugin.register() as kubelet:
        yield kubelet
