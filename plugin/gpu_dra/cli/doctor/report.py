"""Runs the checks, and prints what they find."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

from gpu_dra import errors
from gpu_dra.cli import terminal
from gpu_dra.cli.doctor import driver, kubelet, runtime
from gpu_dra.cli.doctor.cluster import Cluster
from gpu_dra.cli.doctor.finding import Finding, fail
from gpu_dra.cli.settings import Settings

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


def run(settings: Settings, runtime_config: Path | None) -> int:
    """Gives the exit status."""
    cluster = Cluster(settings)
    find_runtime = functools.cache(
        lambda: runtime.find(settings, cluster.runtime_version, runtime_config)
    )
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "driver": lambda: driver.check_files(settings),
        "device nodes": lambda: driver.check_nodes(settings, find_runtime),
        "passthrough": lambda: driver.check_passthrough(settings),
        "hook": lambda: driver.check_hook(settings),
        "runtime": lambda: runtime.check(settings, find_runtime()),
        "kubelet": lambda: kubelet.check_folders(settings),
        "registration": lambda: kubelet.check_registration(settings),
        "rivals": lambda: kubelet.check_rivals(settings),
        "health": lambda: kubelet.check_health(settings),
        "API": cluster.check,
    }
    counts = collections.Counter[str]()
    for topic, check in checks.items():
        for level, text, fix in _guarded(check):
            counts[level] += 1
            mark = click.style(f"{level:4}", fg=_COLOURS[level])
            click.echo(f"{mark}  {topic}: {terminal.printable(text)}")
            if fix:
                click.echo(f"      fix: {terminal.printable(fix)}")
    click.echo(f"Failures: {counts['FAIL']}. Warnings: {counts['warn']}.")
    return 1 if counts["FAIL"] else 0


def _guarded(check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except errors.EXPECTED as error:
        cause, _, fix = errors.explain(error).rpartition("; ")
        yield fail(cause, fix) if cause else fail(fix, "put that right, and run the doctor again")
