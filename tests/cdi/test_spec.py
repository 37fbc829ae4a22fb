import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpu_cdi.errors import CdiError
from gpu_cdi.spec import Device, DeviceNode, Edits, Mount, Spec

ENV = Edits(env=("A=b",))
KIND = "example.com/gpu"


@pytest.mark.parametrize(
    ("kind", "name", "edits", "version"),
    [
        (KIND, "gpu", ENV, "0.3.0"),
        (KIND, "gpu", Edits(mounts=(Mount("/a", "/b", type="bind"),)), "0.4.0"),
        (KIND, "0gpu", ENV, "0.5.0"),
        (KIND, "gpu", Edits(device_nodes=(DeviceNode("/a", "c", 1, 0, host_path="/b"),)), "0.5.0"),
        ("example.com/g.pu", "0gpu", ENV, "0.6.0"),
        (KIND, "0gpu", Edits(additional_gids=(44,)), "0.7.0"),
    ],
)
def test_a_spec_has_the_lowest_version_that_fits(kind, name, edits, version):
    assert Spec(kind, (Device(name, edits),)).version == version
    assert Spec(kind, (Device(name, ENV),), edits).version == version


def test_annotations_need_a_newer_version():
    assert Spec(KIND, (Device("gpu", ENV),), annotations={"a": "b"}).version == "0.6.0"


def test_unused_keys_are_left_out_but_minor_zero_is_not():
    edits = Edits(device_nodes=(DeviceNode("/dev/nvidia0", "c", 195, 0),))
    node = {"path": "/dev/nvidia0", "type": "c", "major": 195, "minor": 0}
    assert json.loads(Spec(KIND, (Device("gpu", edits),)).encode()) == {
        "cdiVersion": "0.3.0",
        "kind": KIND,
        "devices": [{"name": "gpu", "containerEdits": {"deviceNodes": [node]}}],
    }


@pytest.mark.parametrize("name", ["", "-a", "a-", "1g.10gb+me", "a/b", "a\n", "é"])
def test_a_bad_device_name_is_refused(name):
    with pytest.raises(CdiError, match="no CDI device name"):
        Device(name, ENV)


@pytest.mark.parametrize("kind", ["gpu", "1a/gpu", "ab/", "ab/c", "ab/cd/ef", f"ab/{'c' * 64}"])
def test_a_bad_kind_is_refused(kind):
    with pytest.raises(CdiError, match="no CDI kind"):
        Spec(kind, (Device("gpu", ENV),))


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: Spec(KIND, ()), "has no device"),
        (lambda: Spec(KIND, (Device("a", ENV), Device("a", ENV))), "twice"),
        (lambda: Device("a", Edits()), "changes nothing"),
        (lambda: Edits(env=("=b",)), "KEY=value"),
    ],
)
def test_what_a_runtime_would_drop_cannot_be_built(build, complaint):
    with pytest.raises(CdiError, match=complaint):
        build()


@given(st.sampled_from(["y", "1e3", "0o17", "08", "~"]) | st.text(st.characters(max_codepoint=126)))
def test_text_stays_text_for_a_yaml_parser(text):
    spec = Spec(KIND, (Device("12345678e9", Edits(mounts=(Mount(text, text),))),))
    [device] = yaml.safe_load(spec.encode())["devices"]
    assert device["name"] == "12345678e9"
    assert device["containerEdits"]["mounts"] == [{"hostPath": text, "containerPath": text}]
