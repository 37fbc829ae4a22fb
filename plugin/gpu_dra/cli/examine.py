"""Reads one GPU in a process of its own.

The GPU is closed again when that process ends, and a call that hangs can be killed with it.
"""

import contextlib
import math
import signal
import subprocess
import sys

import msgspec

from gpu_cdi import libraries
from gpu_dra import errors, nvml
from gpu_dra.cli.machine import Machine
from gpu_dra.devices.scan import lane, reading
from gpu_dra.devices.scan.reading import Failed, Reading, Scope

_Question = tuple[Machine, Scope, int]


def in_child(machine: Machine, scope: Scope, index: int) -> Reading:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=msgspec.json.encode((machine, scope, index)),
            capture_output=True,
            check=False,
        )
    except OSError as error:
        return Failed(f"cannot start a process to examine it: {error}")
    if child.returncode == -signal.SIGALRM:
        return Failed(lane.hang_message())
    try:
        # The last line, as a library may print too.
        found: Reading = msgspec.json.decode(child.stdout.rpartition(b"\n")[2], type=Reading)
    except msgspec.DecodeError:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Failed(f"the process that examined it ended with {child.returncode}: {last_words}")
    return found


def _read(machine: Machine, scope: Scope, index: int) -> Reading:
    roots = machine.roots
    try:
        library = roots.driver.here(libraries.find_nvml(roots.driver))
        nvml.use_library(machine.load_library(str(library)))
        nvml.init(attach=False)
    except errors.EXPECTED as error:
        return Failed(str(error))
    found = reading.read(index, scope)
    with contextlib.suppress(nvml.NvmlError):
        nvml.shutdown()
    return found


if __name__ == "__main__":
    # Its own timer, so that it ends even if the plugin is killed first.
    nvml.before_each_call.set(lambda: signal.alarm(math.ceil(lane.HANG_SECONDS)))
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=_Question)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(_read(*question)))
