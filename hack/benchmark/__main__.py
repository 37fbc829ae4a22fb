"""Run it inside the test cluster: make benchmark ARGS='--help'."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gpu_dra.cluster.api import Api
from hack.benchmark import commands, health, load, mig, pods, running, sharing, vfio, workload
from hack.benchmark.calls import Figure
from hack.benchmark.claims import Claims
from hack.benchmark.report import Report

_ANY_PLUGIN: dict[str, Callable[[list[str], Claims, float], Iterator[Figure]]] = {
    "plain": workload.start_and_measure,
    "pods": lambda command, claims, _: pods.measure(command, claims),
}
# These steer a mock node.
_OURS_ALONE: dict[str, Callable[[Claims, float], Iterator[Figure]]] = {
    "mig": mig.measure,
    "sharing": lambda claims, _: sharing.measure(claims),
    "vfio": lambda claims, _: vfio.measure(claims),
    "health": lambda claims, _: health.measure(claims),
    "load": lambda claims, _: load.measure(claims),
    "commands": lambda claims, _: commands.measure(claims),
}


def main() -> None:
    options = _parse_options()
    api = Api(Path(os.environ["KUBECONFIG"]))
    with (
        contextlib.closing(Claims(api, os.environ["NODE_NAME"])) as claims,
        running.mock_node(8) as (_, on_mock),
    ):
        plugins = [shlex.split(command) for command in options.command] or [on_mock]
        measures = [partial(_measure, command, options, claims) for command in plugins]
        names = [Path(command[0]).name for command in plugins]
        if socket := options.socket:
            measures = [partial(workload.measure, socket, options.cdi_root, claims, options.idle)]
            names = ["plugin"]
        report = Report(names)
        for _run in range(options.runs):
            # In turns, so that a busy minute on the machine hits every plugin.
            for column, measure in enumerate(measures):
                for label, value in measure():
                    report.add(label, column, value)
    print(report.table())
    if options.plot:
        report.draw(options.plot)


def _measure(command: list[str], options: argparse.Namespace, claims: Claims) -> Iterator[Figure]:
    for row in options.rows:
        if row in _ANY_PLUGIN:
            yield from _ANY_PLUGIN[row](command, claims, options.idle)
        else:
            yield from _OURS_ALONE[row](claims, options.idle)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m hack.benchmark", description="By default, times gpu-dra on mock H100s."
    )
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--command",
        action="append",
        default=[],
        help="starts a plugin, which gets its folders in the environment; repeat it to compare",
    )
    subject.add_argument("--socket", type=Path, help="the DRA socket of a plugin that is running")
    parser.add_argument("--cdi-root", type=Path, default="/var/run/cdi", help="for --socket")
    parser.add_argument(
        "--rows", nargs="+", choices=[*_ANY_PLUGIN, *_OURS_ALONE], help="pods needs a kubelet"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--idle", type=float, default=0, help="seconds to measure idle CPU for")
    parser.add_argument("--plot", type=Path, help="draws two commands' ratios into this SVG file")
    options = parser.parse_args()
    if options.socket and not (options.socket.is_socket() and options.cdi_root.is_dir()):
        parser.error("--socket must be a running plugin's socket, and --cdi-root its CDI folder")
    if options.plot and len(options.command) != 2:
        parser.error("--plot needs --command twice")
    options.rows = options.rows or ["plain", *(() if options.command else _OURS_ALONE)]
    if options.command and _OURS_ALONE.keys() & options.rows:
        parser.error(f"with --command, the rows are {' and '.join(_ANY_PLUGIN)}")
    return options


main()
