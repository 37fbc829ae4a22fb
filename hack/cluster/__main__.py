"""The command line: python3 -m hack.cluster COMMAND."""

import argparse
import os
import secrets
import signal
import sys
from pathlib import Path
from typing import NoReturn

from hack.cluster import command, control, errors, layout, lifecycle, sandbox, supervisor, tools

# Not under TMPDIR: every shell must find it, and a socket's path has at most 107 bytes.
_KEPT = Path("/tmp/gpu-dra-cluster")


def main() -> int:
    arguments = _parse(sys.argv[1:])
    for number in lifecycle.STOP_SIGNALS:
        signal.signal(number, _exit_on_signal)
    try:
        return _dispatch(arguments)
    except (errors.ClusterError, OSError) as error:
        print(f"cluster: {error}", file=sys.stderr)
        return 1


def _dispatch(arguments: argparse.Namespace) -> int:
    if arguments.action == "fetch":
        print(tools.fetch().root)
        return 0
    sandbox.check_prerequisites()
    if arguments.action in ("run", "up", "down") and sandbox.is_inside():
        raise errors.ClusterError(f"`{arguments.action}` works only from outside a test cluster")
    current = layout.State(Path(os.environ.get("GPU_DRA_CLUSTER") or _KEPT))
    match arguments.action:
        case "run":
            return _run(_options(arguments), arguments.argv)
        case "up":
            with lifecycle.started(
                layout.State(_KEPT), tools.fetch(), _options(arguments), keep=True
            ):
                print("The cluster is up. Try: python3 -m hack.cluster exec -- kubectl get nodes")
        case "exec":
            return command.run(current, tools.fetch(), arguments.argv)
        case "down":
            lifecycle.down(layout.State(_KEPT))
        case _:
            control.send(current, arguments.action, arguments.name)
    return 0


def _run(options: layout.Options, argv: list[str]) -> int:
    programs = tools.fetch()
    state = layout.State(Path(f"{_KEPT}-{secrets.token_hex(4)}"))
    with lifecycle.started(state, programs, options, keep=False):
        status = command.run(state, programs, argv)
        if status != 0 and status - 128 not in lifecycle.STOP_SIGNALS:
            lifecycle.print_logs(state)
            print(f"cluster: {argv[0]} exited with status {status}", file=sys.stderr)
    return status


def _options(arguments: argparse.Namespace) -> layout.Options:
    return layout.Options(arguments.control_plane_only, not arguments.no_alpha_gates)


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    sys.exit(128 + number)


def _parse(words: list[str]) -> argparse.Namespace:
    arguments = _parser().parse_args(words)
    if "--" in words:
        # argparse may drop a second "--", as in `exec -- kubectl exec pod -- ls`.
        arguments.argv = words[words.index("--") + 1 :]
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python3 -m hack.cluster",
        description="A real one-node Kubernetes cluster in private namespaces.",
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="COMMAND")
    actions.add_parser("fetch", help="download the programs, unless they are cached")
    run = actions.add_parser("run", help="run a command in a fresh cluster, then remove it")
    up = actions.add_parser("up", help="start a cluster and keep it")
    execute = actions.add_parser("exec", help="run a command in the kept cluster")
    actions.add_parser("down", help="remove the kept cluster")
    for action in ("stop", "start", "restart"):
        one = actions.add_parser(action, help=f"{action} a component and wait until that is done")
        one.add_argument("name", choices=supervisor.RESTARTABLE)
    for starter in (run, up):
        starter.add_argument(
            "--control-plane-only", action="store_true", help="only etcd, the API server and a Node"
        )
        starter.add_argument(
            "--no-alpha-gates", action="store_true", help="leave the alpha DRA feature gates off"
        )
    for runner in (run, execute):
        runner.add_argument("argv", nargs="+", metavar="CMD", help="the command, after --")
    return parser


if __name__ == "__main__":
    sys.exit(main())
