import json
import os

import pytest

from gpu_dra.devices import hook


@pytest.fixture
def source(folder):
    (folder / "hook").write_text("new")
    return folder / "hook"


def hooks(rig):
    spec = json.loads((rig.cdi_root / "k8s.gpu.nvidia.com-driver_files.yaml").read_text())
    return {entry["path"] for entry in spec["containerEdits"].get("hooks", ())}


def test_the_images_hook_replaces_an_older_one_by_rename(new_rig, folder, source):
    target = folder / "plugins/gpu.nvidia.com/nvidia-cdi-hook"
    target.parent.mkdir(parents=True)
    target.write_text("old")
    with target.open() as running:
        rig = new_rig(nvidia_cdi_hook_source=source)
        assert (running.read(), target.read_text()) == ("old", "new")
    assert (hooks(rig), os.access(target, os.X_OK)) == ({str(target)}, True)
    target.chmod(0o644)
    rig.restart()
    assert os.access(target, os.X_OK)


def test_a_named_hook_wins_and_is_not_overwritten(new_rig, folder, source):
    rig = new_rig(nvidia_cdi_hook_source=source, nvidia_cdi_hook_path=folder / "own")
    assert (hooks(rig), (folder / "own").exists()) == ({str(folder / "own")}, False)


def test_it_works_without_one(new_rig, folder):
    assert hooks(new_rig(nvidia_cdi_hook_source=folder / "absent")) == set()


def test_none_is_used_from_a_noexec_mount(new_rig, source, monkeypatch):
    noexec = os.statvfs_result([0] * 8 + [os.ST_NOEXEC, 255])
    monkeypatch.setattr(hook.os, "statvfs", lambda path: noexec)
    assert hooks(new_rig(nvidia_cdi_hook_source=source)) == set()
