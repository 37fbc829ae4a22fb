"""Bring a cluster up, and make sure that it goes away.

    caller
    └─ keeper             outside the sandbox and in its own session; cleans up
       └─ init            PID 1 of the sandbox; when it ends, the kernel kills all the rest
          └─ supervisor   parent of the components

The keeper acts when the caller's end of a pipe closes, so it cleans up even after a SIGKILL.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from hack.cluster import cgroups, control, errors, layout, linux, sandbox, supervisor, tools

STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})


@contextlib.contextmanager
def started(
    state: layout.State, programs: tools.Tools, options: layout.Options, *, keep: bool
) -> Iterator[None]:
    """Run a cluster during the block. With `keep`, a cluster that came up stays up."""
    lifeline_in, lifeline_out = os.pipe()
    ready_in, ready_out = os.pipe()

    def keeper() -> None:
        os.close(lifeline_out)
        os.close(ready_in)
        _keep(state, programs, options, lifeline_in, ready_out)

    # Until the keeper exists, a signal would leave the folder behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    lock = _create_folder(state)
    keeper_pid = _fork(keeper)
    for descriptor in (lock, lifeline_in, ready_out):
        os.close(descriptor)
    kept = False
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if not os.read(ready_in, 1):
            print_logs(state)
            raise errors.ClusterError("the cluster did not start: the cause is in the logs above")
        yield
        if keep:
            os.write(lifeline_out, b"k")
            kept = True
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        os.close(lifeline_out)
        if not kept and os.waitpid(keeper_pid, 0)[1] != 0:
            print(f"cluster: clean-up failed, see {state.log('supervisor')}", file=sys.stderr)


def down(state: layout.State) -> None:
    """End the cluster if there is one, and return when nothing is left of it."""
    with contextlib.suppress(errors.ClusterError):
        signal.pidfd_send_signal(control.supervisor_pidfd(state), signal.SIGKILL)
    errors.wait_for("the cluster to go down", lambda: _sweep(state), timeout=30)


def print_logs(state: layout.State, lines: int = 10) -> None:
    # The supervisor's log names the cause of a failed start, so it comes last.
    for log in sorted(state.logs.glob("*.log"), key=lambda log: (log.stem == "supervisor", log)):
        text = log.read_text(errors="replace")
        # A Go panic names its cause first, and its stack would fill the tail.
        panic = text.rfind("\npanic: ")
        excerpt = text[panic + 1 :].splitlines()[:3] if panic >= 0 else []
        if tail := excerpt + text.splitlines()[-lines:]:
            print(f"--- {log.name}", *(line[:300] for line in tail), sep="\n", file=sys.stderr)


def _create_folder(state: layout.State) -> int:
    """Return a lock on the new state folder. It is held for as long as the keeper lives."""
    if not _sweep(state):
        raise errors.ClusterError("a cluster is already up: use `exec`, or end it with `down`")
    state.root.mkdir(mode=0o700)
    lock = os.open(state.root, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    state.logs.mkdir()
    state.config.mkdir()
    return lock


def _sweep(state: layout.State) -> bool:
    """Remove what a killed keeper left. Return False if the keeper is alive."""
    try:
        lock = os.open(state.root, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return True
    try:
        if os.fstat(lock).st_uid != os.geteuid():
            raise errors.ClusterError(f"{state.root} belongs to another user: remove it first")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if state.root.exists():
            _clean_up(state)
    except BlockingIOError:
        return False
    finally:
        os.close(lock)
    return True


def _clean_up(state: layout.State) -> None:
    cgroups.remove(state)
    shutil.rmtree(state.root)


def _keep(
    state: layout.State, programs: tools.Tools, options: layout.Options, lifeline: int, ready: int
) -> None:
    _detach(state)
    init_pid = None
    try:
        groups = cgroups.create(state)
        linux.unshare(linux.PID)
        init_pid = _fork(lambda: _init(state, programs, options, groups, ready))
    except OSError as error:
        print(f"cannot create cgroups and namespaces, which takes CAP_SYS_ADMIN: {error}")
    sys.stdout.flush()
    os.close(ready)

    # Even after a failed start, the logs stay until the caller has read them.
    if os.read(lifeline, 1):
        signal.sigwait({signal.SIGCHLD, *STOP_SIGNALS})
    if init_pid:
        os.kill(init_pid, signal.SIGKILL)
        os.waitpid(init_pid, 0)
    _clean_up(state)


def _detach(state: layout.State) -> None:
    """Let go of the caller's terminal and pipes, which a kept cluster outlives."""
    os.setsid()
    os.chdir("/")
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    with open(os.devnull) as nothing, state.log("supervisor").open("a") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _init(
    state: layout.State,
    programs: tools.Tools,
    options: layout.Options,
    groups: list[cgroups.Group],
    ready: int,
) -> None:
    def supervise() -> NoReturn:
        cluster = supervisor.Supervisor(state, programs, options)
        cluster.boot()
        server = control.listen(state)
        os.write(ready, b"r")
        control.serve(server, cluster.obey)

    linux.die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sandbox.create(state, groups)
    supervisor_pid = _fork(supervise)
    os.close(ready)
    # Shims and other orphans end up here. In the supervisor, this would steal exit statuses.
    while os.wait()[0] != supervisor_pid:
        pass


def _fork(body: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        body()
        status = 0
    except errors.ClusterError as error:
        print(error, file=sys.stderr)
    except Exception:  # noqa: BLE001 - a forked child must not return into its parent's code.
        traceback.print_exc()
    finally:
        # The child must never unwind into its parent's stack.
        os._exit(status)
