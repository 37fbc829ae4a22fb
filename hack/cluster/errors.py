"""Failures that the user can act on, and the two ways in which they usually arise."""

import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path


class ClusterError(Exception):
    """A failure whose message is enough without a traceback."""


def require(programs: Mapping[str, str]) -> None:
    """Check that each program is on PATH. The values say where to get them."""
    missing = [f"{name} ({source})" for name, source in programs.items() if not shutil.which(name)]
    if missing:
        raise ClusterError(f"not on PATH, please install: {', '.join(missing)}")


def check_output(*argv: str | Path, cwd: Path | None = None) -> str:
    """Run a program quietly, and show what it printed only if it fails."""
    result = subprocess.run(
        argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        command = shlex.join(map(str, argv))
        output = (result.stdout + result.stderr).strip()
        raise ClusterError(f"`{command}` failed with status {result.returncode}:\n{output}")
    return result.stdout


def wait_for(what: str, condition: Callable[[], bool], timeout: float = 90) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise ClusterError(f"gave up waiting for {what} after {timeout:g} s")
        time.sleep(0.05)
