import json

import msgspec
import pytest

from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError
from tests import mig, sharing
from tests.rig import NODE_NAME, result

GATES = frozenset({"DeviceMetadata"})
ROOT = "/var/run/kubernetes.io/dra-device-attributes"


@pytest.fixture
def rig(new_rig):
    return new_rig(feature_gates=GATES)


def files(rig, grant):
    mounts = rig.container(grant)[1].items()
    return {path: json.loads(source.read_text()) for path, source in mounts if ROOT in path}


def from_template(rig, claim, alias):
    allocation = rig.allocations[claim.uid]
    rig.allocations[claim.uid] = msgspec.structs.replace(allocation, pod_claim_name=alias)


@pytest.mark.parametrize(
    "device", ["gpu-0", "gpu-3-mig-3g40gb-9-0", "gpu-0-mig-1g10gb-19-6", "gpu-vfio-0"]
)
def test_each_kind_of_device_has_the_attributes_of_its_slice(new_rig, node, uuids, device):
    node.mig(uuids["gpu-3"], "3g.40gb:0")
    rig = new_rig(feature_gates=GATES | mig.DYNAMIC | {"PassthroughSupport"})
    [published] = [found for found in rig.offered() if found.name == device]
    before, claim = rig.files(), rig.claim(device)
    [grant] = rig.prepare(claim)
    entry = {"driver": "gpu.nvidia.com", "pool": NODE_NAME, "name": device}
    assert files(rig, grant) == {
        f"{ROOT}/resourceclaims/claim-0/gpu/gpu.nvidia.com-metadata.json": {
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": {"name": "claim-0", "namespace": "team", "uid": claim.uid, "generation": 1},
            "requests": [
                {"name": "gpu", "devices": [entry | {"attributes": published.attributes}]}
            ],
        }
    }
    rig.unprepare(claim)
    assert (rig.files(), list(rig.state.glob("*/metadata/*"))) == (before, [])


def test_each_request_has_its_own_file_under_the_pods_name_for_the_claim(new_rig):
    rig = new_rig(feature_gates=GATES, consumable_shares=Shares(count=4))
    claim = rig.claim(
        result("gpu-0", request="pair", **sharing.share(shares="1")),
        result("gpu-1", request="pair", **sharing.share(shares="1")),
        result("gpu-0", request="one/any", **sharing.share(shares="1")),
    )
    from_template(rig, claim, "gpus")
    found = [files(rig, grant) for grant in rig.prepare(claim)]
    folder = f"{ROOT}/resourceclaimtemplates/gpus"
    assert [list(seen) for seen in found] == [
        [f"{folder}/{request}/gpu.nvidia.com-metadata.json"] for request in ("pair", "pair", "one")
    ]
    pair, _, one = (next(iter(seen.values())) for seen in found)
    assert [device["name"] for device in pair["requests"][0]["devices"]] == ["gpu-0", "gpu-1"]
    assert (one["podClaimName"], one["requests"][0]["name"]) == ("gpus", "one/any")


def test_an_annotation_cannot_move_the_mount(rig):
    before, claim = rig.files(), rig.claim("gpu-0")
    from_template(rig, claim, "../../../../etc")
    with pytest.raises(PluginError, match="not a name that Kubernetes makes"):
        rig.prepare(claim)
    assert rig.files() == before


def test_a_repeat_restores_the_file_and_follows_the_gate_with_the_same_ids(rig):
    claim = rig.claim("gpu-0")
    [grant] = rig.prepare(claim)
    [file] = rig.state.glob("*/metadata/*/*")
    file.unlink()
    assert (rig.prepare(claim), len(files(rig, grant))) == ((grant,), 1)
    rig.restart(feature_gates=frozenset())
    assert (rig.prepare(claim), files(rig, grant), file.exists()) == ((grant,), {}, False)


def test_the_files_go_also_if_the_record_is_lost(rig):
    before, claim = rig.files(), rig.prepared("gpu-0")
    rig.record_file(claim).unlink()
    rig.unprepare(claim)
    assert rig.files() == before
