"""The one reconciler that keeps this node's ResourceSlices equal to its devices."""

import threading
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from gpu_dra import log
from gpu_dra.cluster import api, backoff, pool
from gpu_dra.devices.offer import Device
from gpu_dra.errors import PluginError

SLICES = f"{api.RESOURCE_API}/resourceslices"
# A net under the watch. It writes nothing unless something differs.
_RESYNC_SECONDS = 600.0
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


class Publisher:
    """Any thread may set `woken` and read `is_published`. One thread calls `turn`."""

    def __init__(
        self,
        client: api.Api,
        node_name: str,
        offer: Callable[[], Sequence[Device] | None],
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
        self.woken = threading.Event()
        self.is_published = False

    def turn(self, stopping: threading.Event) -> None:
        if self._leads:
            self.woken.wait(_RESYNC_SECONDS)
        else:
            while not (self.woken.wait(_STANDBY_SECONDS) or self._take_lead() or stopping.is_set()):
                pass
        backoff.until_done(self.sync, "cannot publish the ResourceSlices", stopping)

    def sync(self) -> None:
        self.woken.clear()
        if (offered := self._offer()) is None:
            return
        try:
            self._reconcile(offered)
        except PluginError:
            self.is_published = False
            raise

    def _reconcile(self, offered: Sequence[Device]) -> None:
        query = {"fieldSelector": pool.selector(self._node_name)}
        stored = self._api.request("GET", SLICES, _SliceList, query=query).items or []
        current = max((s.spec.pool.generation for s in stored), default=0)
        self._generation = max(self._generation, current)
        self._leads = self._take_lead()
        if not self._leads:
            self.is_published = bool(stored)
            return
        node = self._node()
        owner = pool.Owner("v1", "Node", self._node_name, node.metadata.uid, controller=True)
        devices = self._safe_to_publish(owner, offered)
        if not pool.same(stored, pool.slices(owner, devices, current)):
            if not self._generation and node.status.node_info.kubelet_version:
                # A pod that reaches the kubelet before the plugin does loses a minute.
                self._registered.wait(_REGISTRATION_SECONDS)
            self._generation += 1
            self._write(pool.slices(owner, devices, self._generation), stored)
            log.info(
                "published the ResourceSlices", devices=len(devices), generation=self._generation
            )
            if left_out := [device.name for device in offered if device not in devices]:
                log.warning(
                    "the API server drops taints, so unhealthy devices are left out instead",
                    devices=",".join(left_out),
                )
        self.is_published = True

    def _node(self) -> _Node:
        """Asked each time: a node that is registered anew has another UID."""
        try:
            return self._api.request("GET", f"/api/v1/nodes/{self._node_name}", _Node)
        except api.StatusError as error:
            if error.code == 404:
                raise PluginError(f"there is no node {self._node_name}; check NODE_NAME") from error
            raise

    def _safe_to_publish(self, node: pool.Owner, devices: Sequence[Device]) -> list[Device]:
        """Leave out each device that the server would store without a field that guards it.

        With a gate off, the server drops its fields and reports success. A dry run shows that
        before the scheduler can see the device unguarded.
        """
        guarded = [device for device in devices if device.taints]
        kept: list[Device] = []
        for trial in pool.slices(node, guarded, 1) if guarded else ():
            unnamed = replace(trial.metadata, name="", generate_name="dry-run-")
            body = replace(trial, metadata=unnamed)
            answer = self._api.request(
                "POST", SLICES, pool.Slice, query={"dryRun": "All"}, body=body
            )
            kept += answer.spec.devices or ()
        return [device for device in devices if device not in guarded or device in kept]

    def _write(self, wanted: list[pool.Slice], stored: list[pool.Slice]) -> None:
        """The new generation goes first and hides the old one, whose rest is deleted last."""
        obsolete = {s.metadata.name: s for s in stored}
        written = []
        for new in wanted:
            name = new.metadata.name
            if old := obsolete.pop(name, None):
                metadata = replace(new.metadata, resource_version=old.metadata.resource_version)
                body = replace(new, metadata=metadata)
                written.append(self._api.request("PUT", f"{SLICES}/{name}", pool.Slice, body=body))
            else:
                written.append(self._api.request("POST", SLICES, pool.Slice, body=new))
        for name in obsolete:
            self._api.request("DELETE", f"{SLICES}/{name}", object)
        if not pool.same(written, wanted):
            # As an error this backs off, where a rewrite for each watch event would spin.
            raise PluginError("the API server stored other slices than sent; check its webhooks")
