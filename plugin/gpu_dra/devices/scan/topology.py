"""Which GPUs are NVLink peers."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from concurrent import futures

from gpu_dra import nvml
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.scan.lane import Lane
from gpu_dra.devices.scan.session import Session
from gpu_dra.errors import PluginError

Link = tuple[str, str]
"""Two PCI addresses, the lower first."""
_PATIENCE_SECONDS = 0.5
# Links can come up late, as when Fabric Manager starts or MIG mode ends.
RECHECK_SECONDS = 60.0


@functools.lru_cache(maxsize=4)
def groups(links: frozenset[Link]) -> dict[str, str]:
    """By address, the lowest address of its group. In a group, all are peers of each other."""
    found: list[list[str]] = []
    for address in sorted({address for link in links for address in link}):
        fitting = (group for group in found if all((one, address) in links for one in group))
        if group := next(fitting, None):
            group.append(address)
        else:
            found.append([address])
    return {address: group[0] for group in found if len(group) > 1 for address in group}


class Links:
    """It asks in a lane of its own, as either GPU of a pair may hang."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lane = Lane("nvml-links")
        self._known_until: dict[Link, float] = {}
        self._asking: futures.Future[dict[Link, bool]] | None = None

    def newly_found(self, gpus: Sequence[Gpu]) -> set[Link]:
        """One thread calls it, with the GPUs that have just answered in this session."""
        if self._asking is None:
            pairs = itertools.combinations(sorted(gpus, key=lambda gpu: gpu.pci_address), 2)
            known = {link for link, until in self._known_until.items() if time.monotonic() < until}
            if not (unasked := [pair for pair in pairs if _link(*pair) not in known]):
                return set()
            self._asking = self._lane.submit(lambda: self._ask(unasked))
            futures.wait([self._asking], _PATIENCE_SECONDS)
        if not self._asking.done():
            return set()
        answers, self._asking = self._asking.result(), None
        soon = time.monotonic() + RECHECK_SECONDS
        self._known_until |= {link: math.inf if is_up else soon for link, is_up in answers.items()}
        return {link for link, is_up in answers.items() if is_up}

    def _ask(self, pairs: Iterable[tuple[Gpu, Gpu]]) -> dict[Link, bool]:
        answers = {}

        @functools.cache
        def handle(gpu: Gpu) -> nvml.Handle:
            if (found := nvml.Handle(gpu.index)).uuid() != gpu.uuid:
                raise PluginError("a new session has renumbered it")
            return found

        # One use around all, so that the handles stay valid.
        with contextlib.suppress(PluginError), (use := self._session.use)():
            for one, other in pairs:
                # A pair that fails is asked about again at the next scan.
                with contextlib.suppress(PluginError), use(one.index), use(other.index):
                    answers[_link(one, other)] = handle(one).has_nvlink_to(handle(other))
        return answers


def _link(one: Gpu, other: Gpu) -> Link:
    return one.pci_address, other.pci_address
