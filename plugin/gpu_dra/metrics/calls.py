"""Counts and times the kubelet's calls, claim by claim."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.locks import LockError

_OPERATIONS = ("prepare", "unprepare")
# The Go plugin's are among them, so that sums over a mixed fleet stay right.
_BUCKETS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, *(0.05 * 2**n for n in range(10)), 45)


class _Operation:
    def __init__(self, name: str, total: Counter, seconds: Histogram, in_flight: Gauge) -> None:
        self.total = total.labels(DRIVER_NAME, name)
        self.seconds = seconds.labels(DRIVER_NAME, name)
        self.in_flight = in_flight.labels(DRIVER_NAME, name)
        self.errors = Counter(
            f"nvidia_dra_node_{name}_errors",
            f"Claims whose {name} failed.",
            ("driver", "error_type"),
            registry=None,
        )
        self.lock_errors = self.errors.labels(DRIVER_NAME, "lock_acquire")
        self.other_errors = self.errors.labels(DRIVER_NAME, f"{name}_devices")


class Calls:
    def __init__(self) -> None:
        labels = ("driver", "operation")
        total = Counter("nvidia_dra_requests", "Claims that succeeded.", labels, registry=None)
        seconds = Histogram(
            "nvidia_dra_request_duration_seconds",
            "The time of claims that succeeded.",
            labels,
            buckets=_BUCKETS,
            registry=None,
        )
        busy = Gauge("nvidia_dra_requests_inflight", "Claims in progress.", labels, registry=None)
        self._last_call = Gauge(
            "gpu_dra_kubelet_last_call_timestamp_seconds",
            "When the kubelet last asked for a prepare or an unprepare, or 0.",
            registry=None,
        )
        self._operations = {name: _Operation(name, total, seconds, busy) for name in _OPERATIONS}
        errors = (operation.errors for operation in self._operations.values())
        self.collectors = (total, seconds, busy, self._last_call, *errors)
        self._guard = threading.Lock()
        self._in_progress = collections.Counter[tuple[str, str]]()

    @contextlib.contextmanager
    def meter(self, name: str, claim: ClaimRef) -> Iterator[None]:
        operation, began_at = self._operations[name], time.monotonic()
        self._last_call.set_to_current_time()
        self._count((name, claim.uid), 1)
        try:
            with operation.in_flight.track_inprogress():
                yield
        except Exception as error:
            (
                operation.lock_errors if isinstance(error, LockError) else operation.other_errors
            ).inc()
            raise
        finally:
            self._count((name, claim.uid), -1)
        operation.total.inc()
        operation.seconds.observe(time.monotonic() - began_at)

    def preparing(self) -> set[str]:
        with self._guard:
            return {uid for name, uid in self._in_progress if name == "prepare"}

    def _count(self, key: tuple[str, str], change: int) -> None:
        with self._guard:
            self._in_progress[key] += change
            if not self._in_progress[key]:
                del self._in_progress[key]
