"""Starts plugins that kill themselves at a chosen side effect: python killer.py PLAN LOG ARGS...

The file PLAN holds `before N` or `after N`, or nothing. Side effects are what Python audits as
such, so this knows no step and no file of the plugin.

The crash tests start a thousand plugins, so each is forked after the imports. A line on standard
input starts one, and is answered with its process id and later with its exit status.
"""

import os
import signal
import sys
import threading
import traceback

from gpu_dra.cli import lean, main

CHANGES = {
    *("os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"),
    *("os.truncate", "os.kill", "subprocess.Popen", "socket.connect"),
}
PLAN = os.open(sys.argv[1], os.O_RDONLY)
seen = {}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def is_in_sysfs_write():
    return any(
        frame.f_code.co_qualname == "MockKernel._change" for frame, _ in traceback.walk_stack(None)
    )


def audit(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    # The threads that serve calls, and those that they hand NVML work to.
    if threading.current_thread().name[:3] not in ("dra", "nvm"):
        return
    is_effect = event in CHANGES or is_write
    if (is_effect or event == "fcntl.flock") and is_in_sysfs_write():
        # The kernel finishes a write whoever is killed, so only its start counts.
        is_effect = event == "fcntl.flock"
    if is_effect:
        if event == "os.kill" and arguments[0] == os.getpid():
            return
        if event == "socket.connect" and not isinstance(arguments[1], str):
            return  # The API server is only read.
        # A change of the mock's hardware is one side effect, however many files it takes.
        if "/node/" in str(arguments[0]) and event not in ("os.rename", "subprocess.Popen"):
            return
        if plan := os.pread(PLAN, 100, 0).decode():
            when, number = plan.split()[:2]
            seen[plan] = seen.get(plan, 0) + 1
            if seen[plan] == int(number):
                if when == "before":
                    die()
                sys.setprofile(lambda frame, kind, _: frame.f_code is audit.__code__ or die())


with lean.importing():
    for module in ("gpu_dra.cli.daemon", "gpu_dra.mock", "httpcore2"):
        __import__(module)

while sys.stdin.readline():
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    if not (child := os.fork()):
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.addaudithook(audit)
        main.main(sys.argv[3:])
    os.close(log)
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
