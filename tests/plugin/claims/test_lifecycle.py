import json
import threading
from pathlib import Path

import pytest

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.deadline import Deadline
from gpu_dra.devices.scan import reading
from gpu_dra.errors import PluginError
from gpu_dra.mock import MockNode


def test_a_claims_spec_holds_its_own_gpus_by_minor_and_nothing_of_the_driver(rig):
    claim = rig.prepared("gpu-2", "gpu-0")
    node = {"type": "c", "major": 195, "fileMode": 0o666}
    spec = rig.spec(claim)
    assert spec["containerEdits"] == {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}
    assert spec["devices"] == [
        {
            "name": f"{claim.uid}-gpu-{minor}",
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/nvidia{minor}", "minor": minor, **node}]
            },
        }
        for minor in (2, 0)
    ]


def test_every_returned_id_resolves_to_exactly_one_device(rig):
    grants = [*rig.prepare(rig.claim("gpu-0", "gpu-1")), *rig.prepare(rig.claim("gpu-2"))]
    specs = [json.loads(file.read_text()) for file in rig.cdi_root.iterdir()]
    defined = [f"{spec['kind']}={device['name']}" for spec in specs for device in spec["devices"]]
    assert sorted(defined) == sorted({id for grant in grants for id in grant.cdi_ids})


def test_admin_access_neither_takes_nor_frees_a_gpu(rig):
    admin = rig.prepared("gpu-0", admin_access=True)
    rig.prepared("gpu-0")
    rig.prepared("gpu-0", admin_access=True)
    rig.unprepare(admin)
    with pytest.raises(PluginError, match="is held by claim team/claim-1"):
        rig.prepared("gpu-0")


def test_admin_access_reaches_a_lost_gpu(rig, node, uuids):
    node.lose(uuids["gpu-0"])
    rig.restart()
    assert rig.spec_file(rig.prepared("gpu-0", admin_access=True)).exists()


def test_preparing_twice_takes_one_unprepare(rig):
    before, claim = rig.files(), rig.prepared("gpu-0")
    rig.prepare(claim)
    rig.unprepare(claim)
    assert rig.files() == before


def test_a_repeat_that_fails_keeps_the_claim_prepared(rig):
    claim = rig.prepared("gpu-0")
    rig.spec_file(claim).unlink()
    Path(f"{rig.spec_file(claim)}.tmp").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        rig.prepare(claim)
    rig.sweep()
    with pytest.raises(PluginError, match="is held by claim"):
        rig.prepared("gpu-0")


def test_a_prepared_claim_never_silently_moves_to_another_gpu(rig):
    claim = rig.prepared("gpu-0")
    before = rig.files()
    rig.allocate(claim, "gpu-1")
    with pytest.raises(PluginError, match=r"prepared with gpu-0 .* but now means gpu-1"):
        rig.prepare(claim)
    assert rig.files() == before


def test_a_call_whose_caller_has_gone_prepares_nothing(rig):
    before, hung_up = rig.files(), []
    rig.before_fetch = hung_up.append
    claim = rig.claim("gpu-0", admin_access=True)
    with pytest.raises(PluginError, match="ran out of time"):
        rig.lifecycle.prepare(claim, Deadline.after(20, lambda: not hung_up))
    assert rig.files() == before


@pytest.mark.parametrize("uid", ["", "../../x", "a/b", "a.unfinished", "a\0", "a" * 300])
def test_a_uid_never_becomes_a_path(rig, uid):
    rig.prepared("gpu-0")
    before = rig.files()
    with pytest.raises(PluginError, match="not a UID"):
        rig.prepare(ClaimRef(uid))
    rig.unprepare(ClaimRef(uid))
    assert rig.files() == before


def test_a_reboot_frees_every_gpu_and_a_claim_is_prepared_afresh(rig, node):
    empty = rig.files()
    gone, kept = rig.prepared("gpu-0"), rig.prepared("gpu-1")
    node.reboot()
    rig.restart()

    successor = rig.prepared("gpu-0")
    rig.prepare(kept)
    rig.sweep()

    assert [rig.spec_file(c).exists() for c in (gone, kept, successor)] == [False, True, True]
    rig.unprepare(kept)
    rig.unprepare(successor)
    assert rig.files() == empty


@pytest.mark.parametrize("repeat", [False, True])
def test_a_spec_is_removed_from_where_it_was_written(rig, folder, repeat):
    claim = rig.prepared("gpu-0")
    rig.restart(cdi_root=folder / "elsewhere")
    if repeat:
        rig.prepare(claim)
    rig.unprepare(claim)
    assert list(folder.rglob(f"*{claim.uid}*")) == []


def test_the_gpus_of_one_claim_are_checked_side_by_side(rig, monkeypatch):
    meeting, probe = threading.Barrier(4), reading.probe
    monkeypatch.setattr(reading, "probe", lambda *a, **k: (meeting.wait(10), probe(*a, **k))[1])
    assert len(rig.prepare(rig.claim("gpu-0", "gpu-1", "gpu-2", "gpu-3"))) == 4


def test_another_machines_claims_are_not_taken_for_an_earlier_boots(rig, folder):
    claim = rig.prepared("gpu-0")
    other = MockNode.create(folder / "other", {"t4": 1})
    with pytest.raises(PluginError, match="another --mock setting"):
        rig.restart(mock=other.folder)
    assert rig.spec_file(claim).exists()
