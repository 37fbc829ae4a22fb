"""The one reconciler that keeps this node's ResourceSlices equal to its devices."""

import collections
import random
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_dra import log
from gpu_dra.cluster import abilities, api, backoff, pool
from gpu_dra.devices.offer import Kept, Offer
from gpu_dra.errors import PluginError

# A net under the watch. It writes nothing unless something differs.
_RESYNC_SECONDS = (480, 720)
_RETRY_SECONDS = (0.1, 4.0)
_STANDBY_SECONDS = 0.2
_REGISTRATION_SECONDS = 5.0


class _NodeInfo(msgspec.Struct, frozen=True, rename="camel"):
    kubelet_version: str = ""


class _NodeStatus(msgspec.Struct, frozen=True, rename="camel"):
    node_info: _NodeInfo = _NodeInfo()


class _Node(msgspec.Struct):
    metadata: pool.Metadata
    status: _NodeStatus = _NodeStatus()


class _SliceList(msgspec.Struct):
    items: list[pool.Slice] | None = None


class _Seen(NamedTuple):
    slices: list[pool.Slice]
    node: _Node
    trusted_until: float


class Publisher:
    """Any thread may set `woken`, call `doubt` and read `is_published`. One calls `turn`."""

    def __init__(
        self,
        client: api.Api,
        node_name: str,
        offer: Callable[[Kept], Offer | None],
        take_lead: Callable[[], bool],
        registered: threading.Event,
    ) -> None:
        """`offer` gives None until the devices are known: a restart must not empty the pool.

        Of two instances only the one with the lead writes, or they would undo each other's work.
        """
        self._api = client
        self._node_name = node_name
        self._offer = offer
        self._take_lead = take_lead
        self._registered = registered
        self._generation = 0
        self._leads = True
        """As of the last sync."""
        self._kept = Kept()
        self._synced: tuple[Offer, Offer] | None = None
        """What was wished, and what was left of that with the fields that the server keeps."""
        self._seen: _Seen | None = None
        """What the server holds, until the watch tells of someone else's change."""
        self._heard = collections.deque[str]()
        self._known_versions = collections.deque[str](maxlen=1024)
        self.woken = threading.Event()
        """For when the offer may have changed. If it has not, no request is made."""
        self.is_published = False

    def doubt(self, version: str = "") -> None:
        """For when the stored slices may have changed, or one of them has got this version."""
        self._heard.append(version)
        self.woken.set()

    def turn(self, stopping: threading.Event) -> None:
        if self._leads:
            self.woken.wait(self._seen and self._seen.trusted_until - time.monotonic())
        else:
            while not (self.woken.wait(_STANDBY_SECONDS) or self._take_lead() or stopping.is_set()):
                pass
        backoff.until_done(self.sync, "cannot publish the ResourceSlices", stopping, _RETRY_SECONDS)

    def sync(self) -> None:
        self.woken.clear()
        # Judged here, since the watch can tell of a write before its answer has come.
        heard = {self._heard.popleft() for _ in range(len(self._heard))}
        seen, self._seen = self._seen, None
        if (wished := self._offer(Kept())) is None:
            return
        is_trusted = seen and time.monotonic() < seen.trusted_until and self._take_lead()
        if not is_trusted or heard.difference(self._known_versions):
            seen = None
        if seen and (wished, self._what_is_kept(wished)) == self._synced:
            self._seen = seen
            return
        try:
            if seen := seen or self._look():
                self._seen = self._reconcile(wished, seen)
        except PluginError:
            self.is_published = False
            raise

    def _look(self) -> _Seen | None:
        """None if another instance has the lead."""
        query = {"fieldSelector": pool.selector(self._node_name)}
        stored = self._api.request("GET", pool.PATH, _SliceList, query=query).items or []
        self._known_versions.extend(s.metadata.resource_version for s in stored)
        self._leads = self._take_lead()
        self._generation = max(self._generation, _generation_of(stored))
        if self._leads:
            # A node that is registered anew has another UID, and has lost its slices.
            node = self._api.node(self._node_name, _Node)
            return _Seen(stored, node, time.monotonic() + random.uniform(*_RESYNC_SECONDS))
        self.is_published = bool(stored)
        return None

    def _reconcile(self, wished: Offer, seen: _Seen) -> _Seen:
        stored, node, current = seen.slices, seen.node, _generation_of(seen.slices)
        owner = pool.Owner("v1", "Node", self._node_name, node.metadata.uid, controller=True)
        kept, apart = abilities.needed_for(self._api, owner, wished)
        self._kept = kept
        offered = self._what_is_kept(wished)
        if not pool.same(stored, pool.slices(owner, offered, current, counters_apart=apart)):
            if not self._generation and node.status.node_info.kubelet_version:
                # A pod that reaches the kubelet before the plugin does loses a minute.
                self._registered.wait(_REGISTRATION_SECONDS)
            self._generation += 1
            wanted = pool.slices(owner, offered, self._generation, counters_apart=apart)
            stored = self._write(wanted, stored)
            count = len(offered.devices)
            log.info("published the ResourceSlices", devices=count, generation=self._generation)
            _warn_of_drops(wished, kept)
        self.is_published, self._synced = True, (wished, offered)
        return seen._replace(slices=stored)

    def _what_is_kept(self, wished: Offer) -> Offer:
        # With all kept, a newer offer might need a trial that this one did not.
        return wished if all(self._kept) else self._offer(self._kept) or wished

    def _write(self, wanted: list[pool.Slice], stored: list[pool.Slice]) -> list[pool.Slice]:
        """The new generation goes first and hides the old one, whose rest is deleted last."""
        obsolete = {s.metadata.name: s for s in stored}
        written = []
        for new in wanted:
            name = new.metadata.name
            if old := obsolete.pop(name, None):
                metadata = replace(new.metadata, resource_version=old.metadata.resource_version)
                body = replace(new, metadata=metadata)
                written.append(
                    self._api.request("PUT", f"{pool.PATH}/{name}", pool.Slice, body=body)
                )
            else:
                written.append(self._api.request("POST", pool.PATH, pool.Slice, body=new))
        for name in obsolete:
            self._api.request("DELETE", f"{pool.PATH}/{name}", object)
        if not pool.same(written, wanted):
            # As an error this backs off, where a rewrite for each watch event would spin.
            raise PluginError("the API server stored other slices than sent; check its webhooks")
        self._known_versions.extend(s.metadata.resource_version for s in written)
        return written


def _generation_of(stored: list[pool.Slice]) -> int:
    return max((s.spec.pool.generation for s in stored), default=0)


def _warn_of_drops(wished: Offer, kept: Kept) -> None:
    if not kept.taints and (sick := [device.name for device in wished.devices if device.taints]):
        log.warning(
            "the API server drops taints, so unhealthy devices are left out instead",
            devices=",".join(sick),
        )
    if not kept.counters and wished.counter_sets:
        log.warning(
            "the API server drops counters, so no partition is offered on demand, and a GPU's "
            "VFIO form is withdrawn only once a claim is prepared on it; "
            "turn on the cluster's DRAPartitionableDevices gate"
        )
    if not kept.shares and any(device.allow_multiple_allocations for device in wished.devices):
        log.warning(
            "the API server drops shares, so each device serves one claim; "
            "turn on the cluster's DRAConsumableCapacity gate"
        )
