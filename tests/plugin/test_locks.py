import subprocess
import sys

import pytest

from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.locks import Locks

HOLDER = """
import sys
from pathlib import Path
from gpu_dra.deadline import Deadline
from gpu_dra.locks import Locks
with Locks(Path(sys.argv[1])).hold(["a"], Deadline.after(5)):
    print(flush=True)
    sys.stdin.read()
"""


def is_free(locks, *names, seconds=0.05):
    try:
        with locks.hold(names, Deadline.after(seconds)):
            return True
    except PluginError:
        return False


def test_a_lock_holds_across_processes_until_its_holder_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        locks = Locks(tmp_path)
        assert not is_free(locks, "a")
        assert is_free(locks, "b")
        holder.kill()
        assert is_free(locks, "a", seconds=10)


def test_a_wait_that_times_out_names_the_lock_and_gives_back_the_others(tmp_path):
    locks = Locks(tmp_path)
    with locks.hold(["b"], Deadline.after(1)):
        waiting = locks.hold(["a", "b"], Deadline.after(0.05))
        with pytest.raises(PluginError, match="timed out waiting for other work on b"), waiting:
            pass
        assert is_free(Locks(tmp_path), "a")
    assert is_free(locks, "a", "b")
