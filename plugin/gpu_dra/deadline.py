"""How long a piece of work may still wait."""

import dataclasses
import time
from collections.abc import Callable
from typing import Self, TypeVar

import tenacity

from gpu_dra.errors import PassingError, PluginError

T = TypeVar("T")

# A wait notices within this many seconds that its caller has gone.
_SLICE = 0.1
ASKED_PAUSE = tenacity.wait_exception(lambda error: getattr(error, "pause", 0))


@dataclasses.dataclass(frozen=True)
class Deadline:
    end: float
    is_wanted: Callable[[], bool]
    """False once the caller has hung up."""

    @classmethod
    def after(cls, seconds: float, is_wanted: Callable[[], bool] = lambda: True) -> Self:
        return cls(time.monotonic() + seconds, is_wanted)

    def remaining(self) -> float:
        return max(0.0, self.end - time.monotonic()) if self.is_wanted() else 0.0

    def check(self) -> None:
        if not self.remaining():
            raise PluginError("the call ran out of time; the kubelet will call again")

    def wait(self, arrives_within: Callable[[float], bool], what: str) -> None:
        """Block on something like `Event.wait`, which takes seconds and tells if it came."""
        while not arrives_within(min(_SLICE, self.remaining())):
            if not self.remaining():
                raise PluginError(f"timed out waiting for {what}; the kubelet will call again")

    def retry(self, attempt: Callable[[], T]) -> T:
        """Wait out passing errors, because the kubelet's own retry comes a minute later."""
        try:
            return attempt()  # Nearly always enough, and then tenacity costs nothing.
        except PassingError as error:
            if self.remaining() <= _SLICE + error.pause:
                raise
            self._sleep(error.pause)
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PassingError),
            wait=ASKED_PAUSE + tenacity.wait_random_exponential(multiplier=0.1, min=0.05, max=1),
            stop=lambda state: state.upcoming_sleep + _SLICE >= self.remaining(),
            sleep=self._sleep,
            reraise=True,
        )(attempt)

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := min(end - time.monotonic(), self.remaining())) > 0:
            time.sleep(min(left, _SLICE))
