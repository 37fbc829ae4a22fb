import subprocess
from pathlib import Path

import pytest

from gpu_dra import programs
from gpu_dra.mock.plugin import wait_for
from gpu_dra.mps import control


@pytest.mark.parametrize("script", ["exec sleep 60", "sleep 5 & wait"])
def test_a_program_that_hangs_leaves_no_zombie_and_no_pipe(script, monkeypatch):
    """Python would reap it at the next start of a program, which an idle node never has."""
    children, start = [], subprocess.Popen

    def start_and_note(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_note)
    with pytest.raises(programs.TimedOutError, match="sh did not finish"):
        programs.run(["/bin/sh", "-c", script], {}, 0.1)
    (child,) = children
    wait_for(lambda: not Path(f"/proc/{child.pid}").exists(), "it to be reaped", 3)
    assert child.stdout.closed
    assert child.stderr.closed


def test_a_daemon_that_outlives_its_kill_is_reaped_when_it_ends(monkeypatch):
    monkeypatch.setattr("os.killpg", lambda *_: None)
    monkeypatch.setattr(control, "_QUIT_SECONDS", 0.01)
    daemon = subprocess.Popen(["sleep", "60"])
    control.Control(host=None, folder=None).kill(daemon)
    daemon.kill()
    wait_for(lambda: not Path(f"/proc/{daemon.pid}").exists(), "it to be reaped", 3)
