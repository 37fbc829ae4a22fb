"""Watches this node's own slices. The kubelet deletes them whenever it starts."""

import random
import threading
import time
from collections.abc import Callable

import msgspec

from gpu_dra.cluster import api, backoff, pool

# The server ends each watch after a time in this range. One that outlasts it has stalled.
WATCH_SECONDS = (25, 40)
GRACE_SECONDS = 5.0
# When an API server goes, the watches of all its nodes break in the same moment.
RETRY_SECONDS = (1.5, 16.0)
# A server that starts lets in all who wait at its port together, so what follows is spread too.
RECHECK_SECONDS = 8.0


class _Object(msgspec.Struct):
    """A slice, a bookmark or an error's Status."""

    metadata: pool.Metadata = pool.Metadata()
    code: int = 0
    message: str = ""


class _Event(msgspec.Struct):
    type: str
    object: _Object


class SliceWatch:
    def __init__(self, client: api.Api, node_name: str, on_change: Callable[[str], None]) -> None:
        """`on_change` gets the version that a slice now has, if there is one."""
        self._api = client
        self._node_name = node_name
        self._on_change = on_change
        self._resume_from = ""
        self._due = 0.0
        self._has_watched = False

    def turn(self, stopping: threading.Event) -> None:
        complaint = "the watch on the ResourceSlices broke"
        backoff.until_done(self._watch, complaint, stopping, RETRY_SECONDS)
        if time.monotonic() < self._due:  # A server that stops in good order ends them all.
            stopping.wait(random.uniform(0, RETRY_SECONDS[0]))

    def _watch(self) -> None:
        # After any failure, a 410 included, the next watch starts afresh.
        version, self._resume_from = self._resume_from, ""
        seconds = random.randint(*WATCH_SECONDS)
        self._due = time.monotonic() + seconds
        query = {
            "watch": "true",
            "fieldSelector": pool.selector(self._node_name),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        if version:
            query["resourceVersion"] = version
        with self._api.watch(pool.PATH, _Event, query, seconds + GRACE_SECONDS) as events:
            if not version:
                self._recheck()
            for event in events:
                if event.type == "ERROR":
                    raise api.StatusError(event.object.code, event.object.message)
                version = event.object.metadata.resource_version
                if event.type != "BOOKMARK":
                    self._on_change("" if event.type == "DELETED" else version)
        self._resume_from = version

    def _recheck(self) -> None:
        """A new watch tells of every slice but those that were deleted while none ran."""
        seconds = random.uniform(0, RECHECK_SECONDS) if self._has_watched else 0
        self._has_watched, timer = True, threading.Timer(seconds, self._on_change, [""])
        timer.daemon = True
        timer.start()
