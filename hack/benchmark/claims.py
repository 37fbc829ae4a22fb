"""Allocated claims in a namespace of the benchmark's own. It stands in for the scheduler."""

import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cluster import pool
from gpu_dra.cluster.api import RESOURCE_API, Api

Json = dict[str, Any]


def gpu_config(sharing: Json) -> Json:
    parameters = {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "GpuConfig",
        "sharing": sharing,
    }
    return {"opaque": {"driver": DRIVER_NAME, "parameters": parameters}}


class Claims:
    def __init__(self, api: Api, node_name: str) -> None:
        self.api = api
        self._node_name = node_name
        self._own_slices = {"fieldSelector": pool.selector(node_name)}
        self.namespace = f"benchmark-{uuid.uuid4().hex[:8]}"
        self._path = f"{RESOURCE_API}/namespaces/{self.namespace}/resourceclaims"
        self._numbers = itertools.count()
        labels = {"resource.kubernetes.io/admin-access": "true"}
        body = {"metadata": {"name": self.namespace, "labels": labels}}
        api.request("POST", "/api/v1/namespaces", object, body=body)

    def close(self) -> None:
        self.api.request("DELETE", f"/api/v1/namespaces/{self.namespace}", object)

    def published_devices(self) -> list[str]:
        slices = self.api.request("GET", pool.PATH, Json, query=self._own_slices)["items"]
        return sorted(device["name"] for device in _whole_pool(slices))

    @contextlib.contextmanager
    def awaiting_slices(
        self, are_right: Callable[[list[Json]], bool] = bool
    ) -> Iterator[Callable[[], None]]:
        """Gives a function that waits for such devices. Polling would take CPU from the plugin."""
        with contextlib.ExitStack() as watching:
            query, slices = self._own_slices | {"watch": "true"}, {}
            events = watching.enter_context(self.api.watch(pool.PATH, Json, query, 30))

            def wait() -> None:
                for event in events:
                    slices[event["object"]["metadata"]["name"]] = event["object"]
                    if (devices := _whole_pool([*slices.values()])) and are_right(devices):
                        return watching.close()
                raise TimeoutError("the watch has ended")

            yield wait

    def delete_slices(self) -> None:
        self.api.request("DELETE", pool.PATH, object, query=self._own_slices)

    def allocate(
        self,
        device: str,
        *,
        admin_access: bool = False,
        sharing: Json | None = None,
        share: str = "",
    ) -> ClaimRef:
        """`sharing` is that of a GpuConfig, and `share` an amount of memory."""
        name = f"claim-{next(self._numbers)}"
        admin = {"adminAccess": True} if admin_access else {}
        request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER_NAME, **admin}}
        body = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
        claim = self.api.request("POST", self._path, Json, body=body)
        result: Json = {"request": "gpu", "driver": DRIVER_NAME, "pool": self._node_name, **admin}
        if share:
            result |= {"shareID": str(uuid.uuid4()), "consumedCapacity": {"memory": share}}
        config = [{"source": "FromClaim", **gpu_config(sharing)}] if sharing else []
        devices = {"results": [{**result, "device": device}], "config": config}
        claim["status"] = {"allocation": {"devices": devices}}
        self.api.request("PUT", f"{self._path}/{name}/status", object, body=claim)
        return ClaimRef(claim["metadata"]["uid"], self.namespace, name)


def _whole_pool(slices: list[Json]) -> list[Json]:
    """The devices, unless the pool is being written."""
    pools = {
        (s["spec"]["pool"]["generation"], s["spec"]["pool"]["resourceSliceCount"]) for s in slices
    }
    is_whole = [count for _, count in pools] == [len(slices)]
    return [device for s in slices for device in s["spec"].get("devices") or [] if is_whole]
