"""Writes a mock node's files, with the folders that they need."""

import os
from pathlib import Path


def put(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def link(path: Path, target: str | Path) -> None:
    """A `Path` is made relative, as in sysfs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent) if isinstance(target, Path) else target)
