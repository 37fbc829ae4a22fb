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


class _Node(msgspec.Struct):
    metadata: pool.Metadata


class _SliceList(msgspec.Struct):
    items: list[pool.Slice] | None = None


class Publisher:
    """Any thread may call `wake`. All else belongs to the thread that calls `turn`."""

    def __init__(
        self, client: api.Api, node_name: str, offer: Callable[[], Sequence[Device] | None]
    ) -> None:
        """`offer` gives None until the devices are known: a restart must not empty the pool."""
        self._api = client
        self._node_name = node_name
        self._offer = offer
        self._woken = threading.Event()
        self._generation = 0

    def wake(self) -> None:
        self._woken.set()

    def turn(self, stopping: threading.Event) -> None:
        self._woken.wait(_RESYNC_SECONDS)
        backoff.until_done(self.sync, "cannot publish the ResourceSlices", stopping)

    def sync(self) -> None:
        self._woken.clear()
        if (offered := self._offer()) is None:
            return
        node = self._owner()
        devices = self._safe_to_publish(node, offered)
        query = {"fieldSelector": pool.selector(self._node_name)}
        stored = self._api.request("GET", SLICES, _SliceList, query=query).items or []
        current = max((s.spec.pool.generation for s in stored), default=0)
        self._generation = max(self._generation, current)
        if pool.same(stored, pool.slices(node, devices, current)):
            return
        self._generation += 1
        self._write(pool.slices(node, devices, self._generation), stored)
        log.info("published the ResourceSlices", devices=len(devices), generation=self._generation)
        if left_out := [device.name for device in offered if device not in devices]:
            log.warning(
                "the API server drops taints, so failed devices are left out instead",
                devices=",".join(left_out),
            )

    def _owner(self) -> pool.Owner:
        """Asked each time: a node that is registered anew has another UID."""
        try:
            node = self._api.request("GET", f"/api/v1/nodes/{self._node_name}", _Node)
        except api.StatusError as error:
            if error.code == 404:
                raise PluginError(f"there is no node {self._node_name}; check NODE_NAME") from error
            raise
        return pool.Owner("v1", "Node", self._node_name, node.metadata.uid, controller=True)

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
