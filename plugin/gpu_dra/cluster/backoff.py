"""For the loops that must outlast any outage of the API server."""

import threading
from collections.abc import Callable

import tenacity

from gpu_dra import log
from gpu_dra.deadline import ASKED_PAUSE
from gpu_dra.errors import PluginError


def until_done(
    attempt: Callable[[], None],
    complaint: str,
    stopping: threading.Event,
    seconds: tuple[float, float],
) -> None:
    """Retry with jitter, so that nodes do not return all at once. Log each new cause once.

    The longest wait doubles from the first of `seconds` to the second.
    """
    causes: set[str] = set()

    def report(state: tenacity.RetryCallState) -> None:
        cause = str(state.outcome and state.outcome.exception())
        (log.debug if cause in causes else log.warning)(complaint, error=cause)
        causes.add(cause)

    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PluginError),
        wait=ASKED_PAUSE + tenacity.wait_random_exponential(seconds[0], max=seconds[1], min=0.05),
        stop=tenacity.stop_when_event_set(stopping),
        sleep=stopping.wait,  # type: ignore[arg-type]
        before_sleep=report,
        retry_error_callback=lambda _: None,
    )(attempt)
