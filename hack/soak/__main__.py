"""Run it with: make soak ARGS='--help'. It needs no root."""

import argparse
import collections
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path

from gpu_dra.errors import PluginError
from gpu_dra.mock.plugin import wait_for
from hack.soak import asks, disturbances
from hack.soak.disturbances import Disturbance
from hack.soak.pods import Pods
from hack.soak.site import Failure, Footprint, Site

_WORKERS = 4
# Pools of threads and connections fill up to their peak.
_ALLOWANCE = Footprint(kib=1024, threads=_WORKERS, files=2 * _WORKERS)
# A new process's memory takes about so many calls to settle.
_WARM_UP_CALLS = 10_000
_EVERY_DISTURBANCE = frozenset(d.__name__ for d in (*disturbances.FAULTS, *disturbances.KILLS))


class Soak:
    def __init__(self, site: Site, options: argparse.Namespace) -> None:
        self._site, self._pods, self._options = site, Pods(site), options
        self._dice = random.Random(options.seed)
        self._disturbed = collections.Counter[str]()

    def run(self) -> None:
        """Kills end halfway, so that the second half shows what one process accumulates."""
        site, rounds, began = self._site, self._options.rounds, time.monotonic()
        whole = {*site.uuids, asks.VFIO_DEVICE} - {asks.STATIC_GPU}
        wait_for(lambda: whole <= {*site.offered()}, "the slices")
        wait_for(lambda: any(site.plugin.cdi_root.glob("*.yaml")), "the driver's spec")
        start, footprints = site.state(), list[Sequence[Footprint]]()
        with_kills = self._shuffled(*disturbances.FAULTS, *disturbances.KILLS)
        without = self._shuffled(*disturbances.FAULTS)
        for number in range(1, rounds + 1):
            has_kills = number <= rounds // 2
            # However fast the calls go, each disturbance gets its turn.
            owed = _EVERY_DISTURBANCE if number == rounds // 2 else frozenset()
            until = self._options.calls * number // rounds
            self._round(until, with_kills if has_kills else without, owed)
            self._await_state(start)
            self._run_each_kind()
            self._await_state(start)
            site.check_processes()
            site.server.requests.clear()
            now = site.footprint(site.plugin), site.footprint(site.supervisor)
            footprints += [] if has_kills else [now]
            seconds = time.monotonic() - began
            print(f"{self._pods.calls:,} calls, {seconds:.0f} s: plugin {now[0]}, mps {now[1]}")
        self._hang_programs(start)
        site.check_processes()
        self._report()
        _require_flat(footprints, "threads", "files")
        if self._options.calls / 4 >= _WARM_UP_CALLS:
            _require_flat(footprints, "kib")
        else:
            print("This run is too short to judge memory.")

    def _round(self, until: int, troubles: Iterator[Disturbance], owed: frozenset[str]) -> None:
        def goes_on() -> bool:
            is_done = self._pods.calls >= until and all(map(self._disturbed.get, owed))
            return not is_done and not any(task.done() for task in tasks)

        tasks: list[futures.Future[None]] = []
        with futures.ThreadPoolExecutor(_WORKERS + 1) as threads:
            dice = [random.Random(self._dice.random()) for _ in range(_WORKERS + 1)]
            tasks.append(threads.submit(self._disturb, troubles, dice.pop(), goes_on))
            tasks += [threads.submit(self._work, own, goes_on) for own in dice]
        for task in tasks:
            task.result()

    def _work(self, dice: random.Random, goes_on: Callable[[], bool]) -> None:
        """Each worker keeps its last pod running while it starts the next."""
        earlier = contextlib.ExitStack()
        while goes_on():
            pod = contextlib.ExitStack()
            pod.enter_context(self._pods.run(self._pods.draw(dice), dice))
            earlier.close()
            earlier = pod
        earlier.close()

    def _disturb(
        self, troubles: Iterator[Disturbance], dice: random.Random, goes_on: Callable[[], bool]
    ) -> None:
        while goes_on():
            due = self._pods.calls + self._options.calm
            (trouble := next(troubles))(self._site, dice)
            self._disturbed[trouble.__name__] += 1
            while goes_on() and self._pods.calls < due:
                time.sleep(0.02)

    def _run_each_kind(self) -> None:
        for kind in asks.WEIGHTS:
            with self._pods.run(asks.Ask.draw(kind, self._dice), self._dice) as error:
                if error:
                    raise Failure(f"{kind} fails on an empty and healthy node: {error}")

    def _hang_programs(self, start: set[str]) -> None:
        """Other hangs are ended for the plugin. These it has to end itself."""

        def must_fail(kind: str, gpu: str) -> None:
            with self._pods.run(asks.Ask(kind, (gpu,), (gpu,)), random.Random(0)) as error:
                if not error:
                    raise Failure(f"{kind} was prepared though its program hangs")

        for program in disturbances.PROGRAMS:
            self._site.node.fault(program, delay=600, times=1)
        with futures.ThreadPoolExecutor() as threads:
            list(threads.map(must_fail, ("time slice", "MPS"), ("gpu-2", "gpu-3")))
        self._await_state(start)

    def _await_state(self, start: set[str]) -> None:
        try:
            wait_for(lambda: self._site.state() == start, "the state of the start", 60)
        except PluginError as error:
            now = self._site.state()
            raise Failure(f"left: {sorted(now - start)}; lost: {sorted(start - now)}") from error

    def _shuffled(self, *troubles: Disturbance) -> Iterator[Disturbance]:
        return itertools.cycle(self._dice.sample(troubles, len(troubles)))

    def _report(self) -> None:
        for (kind, outcome), count in sorted(self._pods.outcomes.items()):
            print(f"{kind}, {outcome}: {count:,}")
        for name, count in sorted(self._disturbed.items()):
            print(f"{name}: {count}")
        if not any(outcome == "refused as taken" for _, outcome in self._pods.outcomes):
            raise Failure("no claim was ever refused as taken; raise --calls")


def _require_flat(rounds: Sequence[Sequence[Footprint]], *fields: str) -> None:
    """Compares each process's peak in the later rounds with that in the earlier ones."""
    for footprints, field in itertools.product(zip(*rounds, strict=True), fields):
        values, half = [getattr(one, field) for one in footprints], len(rounds) // 2
        if max(values[half:]) - max(values[:half]) > getattr(_ALLOWANCE, field):
            raise Failure(f"a process grows in {field}: {values}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m hack.soak", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--calls", type=int, default=100_000, help="prepares and unprepares")
    parser.add_argument("--rounds", type=int, default=20, help="the node is emptied after each")
    parser.add_argument("--calm", type=int, default=250, help="calls between two disturbances")
    parser.add_argument("--seed", type=int, default=0, help="threads still interleave by chance")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("growth shows only with 3 rounds or more")
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        site = Site(folder, running)
        try:
            Soak(site, options).run()
        except (Failure, PluginError) as failure:
            sys.exit(f"{site.plugin.log()[-5000:]}\nThe soak failed: {failure}")
    print("The soak passed.")


main()
