"""The flags of the host's programs. Without the host's proc, none is seen."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpu_cdi import atomic


def command_lines(host_root: Path, program: str) -> Iterator[list[str]]:
    """The oldest first, which is the node's own and not one in a pod."""
    for pid in sorted(filter(str.isdigit, atomic.names(host_root / "proc")), key=int):
        with contextlib.suppress(OSError):
            words = os.fsdecode(atomic.read(f"{host_root}/proc/{pid}/cmdline")).split("\0")
            if os.path.basename(words[0]).strip() == program:
                yield words


def flag(words: list[str], *names: str) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, is_joined, value = word.partition("=")
        if name in names:
            return value if is_joined else following
    return None
