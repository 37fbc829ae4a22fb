import errno
import os
from pathlib import Path

import pytest

from gpu_cdi import atomic


def test_a_file_arrives_by_rename_from_a_name_that_runtimes_ignore(tmp_path, monkeypatch):
    renames, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: (renames.append(Path(a)), replace(a, b)))
    file = tmp_path / "new/folder/spec.yaml"

    atomic.write(file, b"content")

    [source] = renames
    assert source.parent == file.parent
    assert source.suffix not in (".yaml", ".json")
    assert [path.read_bytes() for path in file.parent.iterdir()] == [b"content"]


def test_a_file_that_is_right_is_not_touched(tmp_path):
    file = tmp_path / "spec.yaml"
    atomic.write(file, b"content")
    inode = file.stat().st_ino
    atomic.write(file, b"content")
    assert file.stat().st_ino == inode


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    file = tmp_path / "spec.yaml"
    file.write_text("old")
    Path(f"{file}.tmp").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: '.*spec\.yaml'"):
        atomic.write(file, b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_removal_also_clears_what_a_crashed_write_left(tmp_path):
    (tmp_path / "spec.yaml").touch()
    (tmp_path / "spec.yaml.tmp").touch()
    atomic.remove(tmp_path / "spec.yaml")
    assert list(tmp_path.iterdir()) == []


def test_on_a_read_only_disk_only_a_file_that_exists_fails_removal(tmp_path, monkeypatch):
    def unlink(path):
        raise OSError(errno.EROFS, "Read-only file system", path)

    (tmp_path / "there").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        atomic.remove(tmp_path / "absent")
        with pytest.raises(OSError, match="Read-only"):
            atomic.remove(tmp_path / "there")
