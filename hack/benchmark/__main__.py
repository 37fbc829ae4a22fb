"""Run it inside the test cluster: make benchmark ARGS='--help'."""

import argparse
import collections
import contextlib
import os
import shlex
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gpu_dra.cluster.api import Api
from gpu_dra.mock import MockNode
from hack.benchmark import commands, mig, running, sharing, vfio, workload
from hack.benchmark.calls import Figure
from hack.benchmark.claims import Claims

Subject = tuple[str, Callable[[], Iterator[Figure]]]


def main() -> None:
    options = _parse_options()
    api = Api(Path(os.environ["KUBECONFIG"]))
    with (
        contextlib.closing(Claims(api, os.environ["NODE_NAME"])) as claims,
        tempfile.TemporaryDirectory() as scratch,
    ):
        subjects = _subjects(options, claims, scratch)
        figures = collections.defaultdict[str, dict[int, list[float]]](dict)
        for _ in range(options.runs):
            # In turns, so that a busy minute on the machine hits every plugin.
            for column, (_, measure) in enumerate(subjects):
                for label, value in measure():
                    figures[label].setdefault(column, []).append(value)

    print(f"| Median of {options.runs} runs | {' | '.join(name for name, _ in subjects)} |")
    print(f"|---|{'---:|' * len(subjects)}")
    for label, columns in figures.items():
        print(
            f"| {label} | {' | '.join(f'{statistics.median(c):.2f}' for c in columns.values())} |"
        )


def _subjects(options: argparse.Namespace, claims: Claims, scratch: str) -> list[Subject]:
    if options.socket:
        return [
            (
                "plugin",
                partial(workload.measure, options.socket, options.cdi_root, claims, options.idle),
            )
        ]
    plugins = [shlex.split(command) for command in options.command]
    if not plugins:
        MockNode.create(scratch, {"h100": 8})
        return [("gpu-dra", partial(_measure_features, options, claims, scratch))]
    return [
        (Path(c[0]).name, partial(_start_and_measure, c, claims, options.idle)) for c in plugins
    ]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m hack.benchmark", description="By default, times gpu-dra on eight mock H100s."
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
    rows = ["plain", "mig", "sharing", "vfio", "commands"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="on the mock")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--idle", type=float, default=0, help="seconds to measure idle CPU for")
    options = parser.parse_args()
    if options.socket and not (options.socket.is_socket() and options.cdi_root.is_dir()):
        parser.error("--socket must be a running plugin's socket, and --cdi-root its CDI folder")
    return options


def _start_and_measure(command: list[str], claims: Claims, idle: float) -> Iterator[Figure]:
    with running.plugin(command, claims) as plugin:
        yield "Process start to slices published (ms)", plugin.start_milliseconds
        yield from workload.measure(plugin.dra_socket, plugin.cdi_root, claims, idle)


def _measure_features(options: argparse.Namespace, claims: Claims, folder: str) -> Iterator[Figure]:
    if "plain" in options.rows:
        yield from _start_and_measure(
            [running.GPU_DRA, "run", "--mock", folder], claims, options.idle
        )
    if "mig" in options.rows:
        yield from mig.measure(claims, options.idle)
    if "sharing" in options.rows:
        yield from sharing.measure(claims)
    if "vfio" in options.rows:
        yield from vfio.measure(claims)
    if "commands" in options.rows:
        yield from commands.measure(claims, folder)


main()
