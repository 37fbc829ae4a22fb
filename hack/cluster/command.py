"""Run the user's command inside a cluster's sandbox."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from hack.cluster import control, layout, lifecycle, sandbox, tools

_GRACE_SECONDS = 10
_SI_KERNEL = 0x80
_SIGNALS = {signal.SIGCHLD, signal.SIGALRM, *lifecycle.STOP_SIGNALS}


def run(state: layout.State, programs: tools.Tools, argv: Sequence[str]) -> int:
    """Return the command's exit status as a shell would report it."""
    environment = {
        **os.environ,
        "GPU_DRA_CLUSTER": str(state.root),
        "KUBECONFIG": str(state.kubeconfig()),
        "NODE_NAME": layout.NODE_NAME,
        "PATH": f"{programs.client_bin}:{os.environ['PATH']}",
        # kubectl would otherwise fill ~/.kube.
        "KUBECACHEDIR": str(state.root / "kubectl-cache"),
        "CONTAINERD_NAMESPACE": "k8s.io",
    }
    sandbox.enter(control.supervisor_pidfd(state))
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        process = subprocess.Popen(argv, env=environment, preexec_fn=_unblock_signals)
    except OSError as error:
        print(f"cluster: cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    while process.poll() is None:
        _relay(signal.sigwaitinfo(_SIGNALS), process)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _relay(received: signal.struct_siginfo, process: subprocess.Popen[bytes]) -> None:
    # The terminal sends Ctrl-C to the command too, and a second one would cut its clean-up short.
    from_terminal = received.si_signo == signal.SIGINT and received.si_code == _SI_KERNEL
    if received.si_signo == signal.SIGALRM:
        process.kill()
    elif received.si_signo in lifecycle.STOP_SIGNALS and not from_terminal:
        process.send_signal(received.si_signo)
        signal.alarm(_GRACE_SECONDS)
