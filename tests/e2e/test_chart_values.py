"""What the chart renders. These tests need the cluster only for its helm and promtool."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from gpu_dra.cli import flags, gates
from gpu_dra.cli.main import run
from gpu_dra.cli.settings import Settings
from gpu_dra.mock.boards import BOARDS
from gpu_dra.mock.models import MODELS
from tests.e2e import cluster

CHART = Path(cluster.CHART)
SCHEMA = json.loads((CHART / "values.schema.json").read_text())["properties"]


def render(values):
    text = cluster.helm("template", "gpu-dra", CHART, "-f", "-", text=json.dumps(values))
    found = filter(None, yaml.safe_load_all(text))
    return {(doc["kind"], doc["metadata"]["name"]): doc for doc in found}


def plugin(values):
    return render(values)["DaemonSet", "gpu-dra-kubelet-plugin"]["spec"]


def settings_from(values, monkeypatch):
    [container] = plugin(values)["template"]["spec"]["containers"]
    known = {name for flag in flags.ALL for name in re.findall(r"\w+", str(flag.envvar))}
    for variable in container["env"]:
        assert variable["name"] in known
        monkeypatch.setenv(variable["name"], variable.get("value", "x").replace("$$", "$"))
    return Settings(**run.make_context("run", []).params)


def test_the_default_values_run_on_labelled_nodes_with_the_hosts_driver(monkeypatch):
    cluster.helm("install", "dry", CHART, "--dry-run=server", "--set=deviceClasses.enabled=false")
    daemon_set = render({})["DaemonSet", "gpu-dra-kubelet-plugin"]
    cluster.kubectl("create", "--dry-run=server", "-f", "-", text=json.dumps(daemon_set))
    assert "nvidia.com/gpu.present" in str(plugin({})["template"]["spec"]["affinity"])
    machine = settings_from({}, monkeypatch).machine
    assert (machine.driver_root, machine.driver_root_on_host, machine.is_mock) == (
        "/host",
        "/",
        False,
    )
    assert not {"PodMonitor", "PrometheusRule", "ConfigMap"} & {kind for kind, _ in render({})}


def test_values_for_nvidias_chart_carry_over(monkeypatch):
    values = {
        "nvidiaDriverRoot": "/var/run/nvidia/driver/",
        "gpuResourcesEnabledOverride": True,
        "resources": {"gpus": {"enabled": True}, "computeDomains": {"enabled": False}},
        "featureGates": {"MPSSupport": True, "ConsumableShares": True, "DynamicMIG": False},
        "consumableShares": 4,
        "logVerbosity": "6",
        "controller": {"replicas": 2},
        "kubeletPlugin": {
            "updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}},
            "containers": {"gpus": {"env": [{"name": "ADDITIONAL_XIDS_TO_IGNORE", "value": "94"}]}},
        },
    }
    settings = settings_from(values, monkeypatch)
    assert settings.machine.driver_root == "/host/run/nvidia/driver"
    assert settings.feature_gates == {"MPSSupport", "ConsumableShares"}
    assert (settings.consumable_shares.count, settings.verbosity) == (4, 6)
    assert settings.additional_xids_to_ignore == {94}
    assert plugin(values)["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0


def test_our_own_values_reach_the_plugin_as_text(monkeypatch):
    values = {"excludeGPUs": ["0000:18:00.0"], "additionalXidsToIgnore": [48, 119]}
    values |= {"takeover": {"namespace": "nvidia", "dynamicMIG": True}, "evictOnFault": True}
    settings = settings_from(values | {"cdiRoot": '/a "b": $(NODE_NAME)'}, monkeypatch)
    assert (settings.exclude_gpus, settings.additional_xids_to_ignore) == (
        {"0000:18:00.0"},
        {48, 119},
    )
    assert (settings.namespace, settings.inherit_dynamic_mig) == ("nvidia", True)
    assert (settings.evict_on_fault, str(settings.cdi_root)) == (True, '/a "b": $(NODE_NAME)')


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("mockGpus=h100=8", "mockGpus"),
        ("mockGPUs=h900=8", "mockGPUs"),
        ("nvidiaDriverRoot=relative", "nvidiaDriverRoot"),
        ("featureGates.DynamicMig=true", "DynamicMig"),
        ("featureGates.FabricManagerPartitioning=true", "this version has no"),
        ("consumableShares=4", "needs featureGates.ConsumableShares"),
        ("serviceAccount.create=false", "set serviceAccount.name"),
        ("maskNvidiaDriverParams=true", "maskNvidiaDriverParams"),
    ],
)
def test_a_wrong_value_is_named_before_anything_is_installed(setting, complaint):
    command = ["helm", "template", CHART, "--set", setting]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert (outcome.returncode, complaint in outcome.stderr) == (1, True)


def test_values_can_be_emptied_and_the_probes_turned_off():
    emptied = dict.fromkeys(("podAnnotations", "updateStrategy", "affinity", "tolerations"))
    spec = plugin({"kubeletPlugin": emptied | {"containers": {"gpus": {"healthcheckPort": -1}}}})
    assert ("Probe" in str(spec), spec["minReadySeconds"] > 0) == (False, True)


@pytest.mark.parametrize(("namespace", "has_role"), [("kube-system", True), ("deleted", False)])
def test_the_go_plugins_namespace_may_be_gone(namespace, has_role):
    settings = f"--set=takeover.namespace={namespace},deviceClasses.enabled=false"
    text = cluster.helm("template", "gpu-dra", CHART, "--dry-run=server", settings)
    assert ("gpu-dra-takeover" in text) == has_role


def test_the_schema_knows_the_plugins_gates_and_models():
    assert set(SCHEMA["featureGates"]["propertyNames"]["enum"]) == gates.KNOWN
    assert all(re.fullmatch(SCHEMA["mockGPUs"]["pattern"], f"{model}=2") for model in MODELS)
    assert all(re.fullmatch(SCHEMA["mockGPUs"]["pattern"], board) for board in BOARDS)


def test_alerts_and_panels_parse_and_use_the_manuals_metrics(tmp_path):
    """test_metrics.py holds the manual to what is served."""
    on = {"enabled": True}
    found = render({"monitoring": {"podMonitor": on, "alerts": on, "dashboard": on}})
    [group] = found["PrometheusRule", "gpu-dra"]["spec"]["groups"]
    panels = json.loads(found["ConfigMap", "gpu-dra"]["data"]["gpu-dra.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    group["rules"] += [
        {"record": "q", "expr": q.replace("$__rate_interval", "5m")} for q in queries
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    cluster.run("promtool", "check", "rules", tmp_path / "rules.yaml")
    used = set(re.findall(r"\b(?:gpu|nvidia)_dra_\w+?(?=_bucket|\b)", str(group)))
    assert used <= set(re.findall(r"`(\w+)`", Path("docs/monitoring.md").read_text()))


def test_the_alerts_fire_for_their_causes_alone():
    cluster.run("promtool", "test", "rules", Path(__file__).with_name("alerts.yaml"))
