import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cli import gates
from gpu_dra.cli.main import main
from gpu_dra.mock import MockNode
from gpu_dra.mock.kubelet import Kubelet, handshake
from gpu_dra.mock.plugin import Plugin, wait_for


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--node-name", "Big Node"], "not a node's name"),
        (["--exclude-gpus", "gpu-3"], "neither a GPU's UUID nor a PCI address"),
        (["--feature-gates", "DynamicMig=true"], "no feature gate; the gates are"),
        (["--feature-gates", "MPSSupport"], "write MPSSupport=true or"),
        (["--consumable-shares", "4"], "needs --feature-gates ConsumableShares=true"),
        (["--consumable-shares", "0"], "is not disabled, memory, unlimited or a number"),
        (["--feature-gates", "DRAListTypeAttributes=true"], "this version has no DRAList"),
        (["--additional-xids-to-ignore", "94,x"], "not an XID's number"),
        (["--healthcheck-port", "70000"], "range"),
        (["--http-endpoint", "8080"], "is not HOST:PORT or :PORT"),
        (["--http-endpoint", ":70000"], "is not HOST:PORT or :PORT"),
        (["--metrics-path", "metrics"], "not a URL's path"),
        (["--namespace", "../x"], "not a namespace's name"),
        (["--pod-uid", "../x"], "not a pod's UID"),
        (["--cdi-root", ""], "name a folder"),
        (["--logging-format", "xml"], "'text', 'json'"),
    ],
)
def test_a_wrong_flag_is_named_with_the_fix(flags, complaint):
    outcome = CliRunner().invoke(main, ["run", "--node-name", "n", *flags])
    assert outcome.exit_code == 2
    assert flags[0] in outcome.output
    assert complaint in outcome.output


def test_gates_are_read_as_the_go_chart_writes_them():
    assert gates.parse("MPSSupport=true, DynamicMIG=1,DynamicMIG=false,") == {"MPSSupport"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--kubeconfig", "/absent"], "cannot use the kubeconfig /absent"),
        (["--kubeconfig", __file__], "set KUBECONFIG to a working kubeconfig"),
        (["--mock", "/absent"], "make one with gpu-dra mock create"),
        (["--mock", "", "--host-root", "/absent"], "set HOST_ROOT"),
        (["--kubelet-plugins-directory-path", "/dev/null/x"], "/dev/null/x"),
        (["--kubelet-registrar-directory-path", "/" + "x" * 90], "longer than 107 bytes"),
    ],
)
def test_a_start_that_cannot_work_ends_with_one_line(new_plugin, flags, complaint):
    with new_plugin(*flags) as plugin:
        assert plugin.process.wait(30) == 1
    [line] = plugin.log().splitlines()
    assert complaint in line


def test_the_go_plugins_variables_set_it_up(folder, node, server, uuids):
    odd = folder / "a b%41?#"
    environment = {
        "NODE_NAME": server.node_name,
        "KUBECONFIG": str(server.kubeconfig),
        "CDI_ROOT": str(folder / "specs"),
        "KUBELET_REGISTRAR_DIRECTORY_PATH": str(odd),
        "KUBELET_PLUGINS_DIRECTORY_PATH": str(odd),
        "NVIDIA_CDI_HOOK_PATH": "/opt/nvidia-cdi-hook",
        "EXCLUDE_GPUS": uuids["gpu-0"],
        "FEATURE_GATES": "",
        "POD_UID": "1234",
    }
    command = [sys.executable, "-m", "gpu_dra", "run", "--mock", node.folder, "-v=4"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            [published] = wait_for(server.slices, "the slice")
            endpoint = handshake(odd / "gpu.nvidia.com-1234-reg.sock").endpoint
            assert endpoint == str(odd / "gpu.nvidia.com/dra-1234.sock")
            claim = server.allocate("a", "gpu-1")
            with Kubelet(endpoint) as kubelet:
                assert kubelet.prepare(claim)[claim.uid].devices
        finally:
            process.terminate()
    assert len(published["spec"]["devices"]) == 3
    assert "/opt/nvidia-cdi-hook" in next((folder / "specs").glob("*driver*")).read_text()


@pytest.mark.parametrize("form", ["text", "json"])
def test_each_event_is_one_line_that_names_the_claim(new_plugin, server, form):
    good, evil = server.allocate("good", "gpu-0"), ClaimRef("uid", "ns", 'x"\nforged')
    with new_plugin("--logging-format", form) as plugin, plugin.register() as kubelet:
        kubelet.prepare(good, evil)
    lines = plugin.log().splitlines()
    if form == "json":
        events = {event["msg"]: event for event in map(json.loads, lines)}
        assert events["prepared"].items() >= good.log_fields.items()
        assert events["cannot prepare"].items() >= evil.log_fields.items()
    else:
        assert all(line.startswith("20") for line in lines)
        assert f'INFO "prepared" namespace=default name=good uid={good.uid}' in plugin.log()


def test_the_daemon_imports_only_what_it_runs(folder, server):
    options = {"environment": {"PYTHONPROFILEIMPORTTIME": "1"}}
    no_driver = "--nvidia-driver-root", folder, "--host-root", folder / "node"
    MockNode.create(folder / "node")
    with Plugin(folder, server.kubeconfig, server.node_name, *no_driver, **options) as plugin:
        wait_for(server.slices, "the slice")
    modules = {line.rpartition("|")[2].strip() for line in plugin.log().splitlines()}
    assert "grpc" in modules
    assert not {"rich", "http.server", "gpu_dra.mock", "anyio._core", "hpack"} & modules


def test_the_demo_shows_every_stage_and_ends(tmp_path):
    command = [sys.executable, "-m", "gpu_dra", "demo"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path, timeout=60)
    stages = ["found a GPU", "81559Mi", "prepared default/training", "/dev/nvidia1", "is held by"]
    places = [output.index(text) for text in (*stages, "is lost", "removed cdi/", "Nothing of")]
    assert places == sorted(places)
