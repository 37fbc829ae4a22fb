"""Checks the API server's version and gates, and this account's rights. It stores nothing."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from gpu_dra import DRIVER_NAME
from gpu_dra.cli import gates
from gpu_dra.cli.doctor.finding import Finding, fail, ok, warn
from gpu_dra.cli.settings import Settings
from gpu_dra.cluster import abilities, api, pool
from gpu_dra.errors import PluginError

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_SECONDS = 5.0
_RIGHTS: tuple[tuple[str, str, str, tuple[str, ...]], ...] = (
    ("resource.k8s.io", "resourceclaims", "", ("get",)),
    ("resource.k8s.io", "resourceslices", "", ("list", "watch", "create", "update", "delete")),
    ("resource.k8s.io", "deviceclasses", "", ("get",)),
    ("", "nodes", "", ("get",)),
    ("", "events", "default", ("create",)),
)


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @property
    def runtime_version(self) -> tuple[str, tuple[int, ...]]:
        with contextlib.suppress(PluginError):
            name, _, version = self._node_info("containerRuntimeVersion").partition("://")
            return name, _numbers(version)
        return "", ()

    def check(self) -> Iterator[Finding]:
        if isinstance(self._version, PluginError):
            raise self._version
        if _numbers(self._version) < (1, 34):
            yield fail(f"Kubernetes {self._version} is too old", "upgrade it to 1.34.2 or later")
            return
        if denied := list(self._denied()):
            yield fail(
                f"this account may not {', '.join(denied)}",
                "give it the roles of the chart, or run the doctor in the plugin's pod",
            )
            return
        query = {"fieldSelector": pool.selector(self._settings.node_name)}
        try:
            slices = self._api.request("GET", pool.PATH, dict, query=query).get("items")
        except api.StatusError as error:
            if error.code != 404:
                raise
            fix = "turn on that API and the DynamicResourceAllocation gate"
            yield fail("the API server does not serve resource.k8s.io/v1", fix)
            return
        yield ok(f"Kubernetes {self._version}, and this account has all rights that it needs")
        if (kubelet := self._node_info("kubeletVersion")) and _numbers(kubelet) < (1, 34, 2):
            cause = (
                f"kubelet {kubelet} is too old: it lacks the API, or hangs after 30 idle minutes"
            )
            yield fail(cause, "upgrade it to 1.34.2 or later")
        yield from list(self._check_gates()) or [ok("it has the gates that these settings need")]
        yield from self._check_claims_can_come()
        if not slices:
            yield fail("this node has no ResourceSlice", "start the plugin, or read its log")

    def _check_gates(self) -> Iterator[Finding]:
        settings, uid = self._settings, self._node["metadata"]["uid"]
        owner = pool.Owner("v1", "Node", settings.node_name, uid, controller=True)
        kept, on = abilities.of(self._api, owner).kept, settings.feature_gates
        off = "the gate {} is off, so {}".format
        fix = "turn it on in the API server, the scheduler and the controller manager"
        if not kept.taints:
            yield warn(off("DRADeviceTaints", "faulty GPUs are left out, not tainted"), fix)
        if not kept.counters and gates.DYNAMIC_MIG in on:
            yield fail(off("DRAPartitionableDevices", "no partition is offered on demand"), fix)
        if not kept.counters and gates.PASSTHROUGH in on:
            yield warn(off("DRAPartitionableDevices", "two claims can get forms of one GPU"), fix)
        if not kept.shares and settings.consumable_shares:
            yield fail(off("DRAConsumableCapacity", "each device serves one claim"), fix)

    def _check_claims_can_come(self) -> Iterator[Finding]:
        try:
            self._api.request("GET", f"{api.RESOURCE_API}/deviceclasses/{DRIVER_NAME}", object)
        except api.StatusError as error:
            if error.code != 404:
                raise
            fix = "set deviceClasses.enabled=true in the chart"
            yield fail(f"there is no DeviceClass {DRIVER_NAME}, so its claims stay pending", fix)
        if self._node.get("status", {}).get("allocatable", {}).get("nvidia.com/gpu") == "0":
            yield warn(
                "a device plugin has left nvidia.com/gpu: 0 on this node, so pods with that limit "
                "may stay pending",
                "remove it from the node's status, as docs/switching.md shows",
            )

    def _denied(self) -> Iterator[str]:
        rights = list(_RIGHTS)
        if any(self._settings.mps_folder.glob("*-*/pipe")):  # The Go plugin's daemons.
            rights.append(("apps", "deployments", self._settings.namespace, ("delete",)))
        for group, resource, namespace, verbs in rights:
            for verb in verbs:
                asked = {"group": group, "resource": resource, "namespace": namespace, "verb": verb}
                body = {"spec": {"resourceAttributes": asked}}
                if not self._api.request("POST", _REVIEWS, dict, body=body)["status"]["allowed"]:
                    yield f"{verb} {resource}"

    def _node_info(self, field: str) -> str:
        return str(self._node.get("status", {}).get("nodeInfo", {}).get(field, ""))

    @functools.cached_property
    def _api(self) -> api.Api:
        return api.Api(self._settings.kubeconfig)

    @functools.cached_property
    def _version(self) -> str | PluginError:
        """The error is kept too, so that a server that is down is waited for once."""
        try:
            return str(self._api.request("GET", "/version", dict, seconds=_SECONDS)["gitVersion"])
        except PluginError as error:
            return error

    @functools.cached_property
    def _node(self) -> Any:
        if isinstance(self._version, PluginError):
            raise self._version
        if not (name := self._settings.node_name):
            raise PluginError("the node's name is not set; give --node-name")
        return self._api.node(name, dict)


def _numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
