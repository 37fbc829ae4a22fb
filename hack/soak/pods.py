"""Prepares and unprepares as the kubelet does, and checks each answer."""

import collections
import contextlib
import itertools
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.mock.plugin import wait_for
from hack.soak.asks import WEIGHTS, Ask
from hack.soak.site import Failure, Site

# So often the scheduler is wrong, as after a forced deletion, and the plugin has to refuse.
_BLIND = 0.1
_REPEATS = 0.2
_UNPREPARE_SECONDS = 120
_DIED = "the plugin died"


class Pods:
    """Any thread may run one."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._guard = threading.Lock()
        self._allocated: set[Ask] = set()
        self._running: set[Ask] = set()
        self._numbers = itertools.count()
        self.calls = 0
        self.outcomes = collections.Counter[tuple[str, str]]()

    def draw(self, dice: random.Random) -> Ask:
        while True:
            [kind] = dice.choices([*WEIGHTS], [*WEIGHTS.values()])
            is_blind = dice.random() < _BLIND
            for ask in (Ask.draw(kind, dice) for _ in range(5)):
                with self._guard:
                    if is_blind or not ask.clashes(self._allocated):
                        self._allocated.add(ask)
                        return ask

    @contextlib.contextmanager
    def run(self, ask: Ask, dice: random.Random) -> Iterator[str]:
        """The pod runs within the block, unless this gives the error that kept it from that."""
        site, name = self._site, f"claim-{next(self._numbers)}"
        claim = site.server.allocate(name, *ask.results(), config=ask.config())
        resets = [site.resets[gpu] for gpu in ask.gpus]
        error = self._call(site.kubelet.prepare, claim)
        with self._guard:
            self.outcomes[ask.kind, _outcome(error)] += 1
            if not error:
                if rivals := ask.clashes(self._running):
                    raise Failure(f"{claim} is double-booked: {ask} beside {rivals}")
                self._running.add(ask)
        if error:
            if error != _DIED and "rollback failed" not in error:
                self._require_no_files(claim, f"failed ({error})")
            yield error
        else:
            self._check(claim, ask, resets)
            yield ""
            if dice.random() < _REPEATS:
                self._call(site.kubelet.prepare, claim)
            self._check(claim, ask, resets)
        self._end(claim, ask)

    def _end(self, claim: ClaimRef, ask: Ask) -> None:
        errors = [""]

        def is_released() -> bool:
            errors.append(self._call(self._site.kubelet.unprepare, claim, counts=len(errors) == 1))
            return not errors[-1]

        with self._guard:
            self._running.discard(ask)
        try:
            wait_for(is_released, f"the unprepare of {claim}, {ask}", _UNPREPARE_SECONDS)
        except Exception as error:
            raise Failure(f"{error}: {errors[-1]}") from error
        self._require_no_files(claim, "was unprepared")
        self._site.server.delete(claim)
        with self._guard:
            self._allocated.discard(ask)

    def _require_no_files(self, claim: ClaimRef, what: str) -> None:
        if files := self._site.plugin.files_of(claim):
            raise Failure(f"{claim} {what}, but has left {files}")

    def _check(self, claim: ClaimRef, ask: Ask, resets: list[int]) -> None:
        site = self._site
        gpus = [site.gpu(name) for name in ask.gpus]
        spec = site.spec(claim.uid)
        minors = [] if ask.kind == "VFIO" else sorted(gpu["minor"] for gpu in gpus)
        has_spec = (
            spec and sorted(map(int, re.findall(r'"path":"/dev/nvidia(\d+)"', spec))) == minors
        )
        if resets != [site.resets[gpu] for gpu in ask.gpus] or any(n % 2 for n in resets):
            return  # A reset undoes what was set up.
        if not (has_spec and all(map(ask.is_met_by, gpus))):
            raise Failure(f"{claim} lacks its spec or its hardware: {ask} has {gpus}")

    def _call(
        self, method: Callable[[ClaimRef], Mapping[str, Any]], claim: ClaimRef, counts: bool = True
    ) -> str:
        with self._guard:
            self.calls += counts
        try:
            error = str(method(claim)[claim.uid].error)
        except grpc.RpcError as failure:
            if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Failure(f"a call for {claim} got no answer") from failure
            try:
                grpc.channel_ready_future(self._site.kubelet.channel).result(60)
            except grpc.FutureTimeoutError:
                raise Failure("the plugin has stopped serving") from failure
            return _DIED
        if "report this bug" in error:
            raise Failure(error)
        return error


def _outcome(error: str) -> str:
    taken = ("held by", "is shared with", "left for a share", "is passed through")
    return "refused as taken" if any(t in error for t in taken) else "failed" if error else "ran"
