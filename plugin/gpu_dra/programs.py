"""Runs the driver's programs: with no shell, and with a time limit."""

import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import AnyStr

from gpu_cdi import files
from gpu_cdi.roots import Root
from gpu_dra.errors import PluginError


class TimedOutError(PluginError):
    pass


def find(root: Root, name: str) -> Path:
    if found := files.find_program(root, name):
        return root.here(found[1])
    raise PluginError(f"{name} is not under the driver root {root.path}; install it")


def run(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    seconds: float,
    *,
    feed: str = "",
    folder: Path | None = None,
) -> str:
    """Gives its output. CPython uses vfork and exec, which is safe beside gRPC's threads."""
    name, pipe = Path(command[0]).name, subprocess.PIPE
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=folder, errors="replace"
    )
    try:
        output, complaints = child.communicate(feed, seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        reap_later(child)
        raise TimedOutError(f"{name} did not finish within {seconds:.1f} s") from None
    if child.returncode:
        raise PluginError(f"{name} {ending(child.returncode, output.strip() or complaints)}")
    return output


def reap_later(killed: subprocess.Popen[AnyStr]) -> None:
    """No caller waits for it, as one that hangs in the driver outlives even a kill."""

    def reap() -> None:
        with killed:  # Closes its pipes, then waits.
            pass

    threading.Thread(target=reap, name="reaper", daemon=True).start()


def ending(status: int, output: str) -> str:
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return f"{how}: {' / '.join(output.strip().splitlines()[-2:])[-300:]}".removesuffix(": ")
