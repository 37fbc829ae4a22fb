"""Start the components inside the sandbox, then stop and start them on request."""

import os
import subprocess
from typing import Any

from hack.cluster import api, components, credentials, errors, images, layout, tools

RESTARTABLE = ("kubelet", "apiserver", "containerd")


class Supervisor:
    def __init__(self, state: layout.State, programs: tools.Tools, options: layout.Options) -> None:
        credentials.write(state)
        self._setup = components.Setup(state, programs, options, api.Api(state))
        self._components: dict[str, components.Component] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def boot(self) -> None:
        setup = self._setup
        self._spawn(components.etcd(setup))
        self._await("etcd")
        self._spawn(components.apiserver(setup))
        if setup.options.control_plane_only:
            self._await("apiserver")
            # The kubelet and the controller manager would have made these.
            setup.client.create("/api/v1/nodes", layout.NODE_NAME)
            setup.client.create("/api/v1/namespaces/default/serviceaccounts", "default")
            return

        self._spawn(components.containerd(setup))
        self._await("containerd")
        images.load(setup.state, setup.programs)
        # Clients that start before the API server is ready back off for seconds.
        self._await("apiserver")
        for build in (components.kubelet, components.controller_manager, components.scheduler):
            self._spawn(build(setup))
        for name in ("kubelet", "controller-manager", "scheduler"):
            self._await(name)
        self._await_node(stale_heartbeat=None)

    def obey(self, action: str, name: str) -> None:
        if name not in self._components:
            raise errors.ClusterError(f"a cluster started with --control-plane-only has no {name}")
        if action in ("stop", "restart"):
            self._stop(name)
        if action in ("start", "restart"):
            self._start(name)

    def _stop(self, name: str) -> None:
        process = self._processes[name]
        process.terminate()
        try:
            process.wait(self._components[name].grace)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _start(self, name: str) -> None:
        if self._running(name):
            return
        if name == "kubelet" and not self._running("containerd"):
            raise errors.ClusterError("the kubelet cannot start without containerd: start it first")
        heartbeat = self._ready_heartbeat()
        self._spawn(self._components[name])
        self._await(name)
        if not all(self._running(other) for other in RESTARTABLE):
            return
        if name == "containerd":
            errors.wait_for("the kubelet to reconnect", self._kubelet_reaches_containerd)
        if name == "kubelet":
            self._await_node(stale_heartbeat=heartbeat)
            errors.wait_for("the kubelet to adopt its pods", self._kubelet_knows_its_pods)

    def _running(self, name: str) -> bool:
        return name in self._processes and self._processes[name].poll() is None

    def _spawn(self, component: components.Component) -> None:
        programs = self._setup.programs
        # Only PATH is passed on: the caller's proxy or ETCD_* settings would misdirect them.
        path = f"{programs.conda_bin}:{programs.debian_bin}:{os.environ['PATH']}"
        with self._setup.state.log(component.name).open("ab") as log:
            process = subprocess.Popen(component.argv, env={"PATH": path}, stdout=log, stderr=log)
        self._components[component.name] = component
        self._processes[component.name] = process

    def _await(self, name: str) -> None:
        def ready() -> bool:
            self._check_alive(name)
            return self._components[name].ready()

        errors.wait_for(name, ready)

    def _await_node(self, stale_heartbeat: str | None) -> None:
        """Wait for this kubelet's own word. The Node stays Ready from the one before it."""

        def ready() -> bool:
            self._check_alive("kubelet")
            return self._ready_heartbeat() not in (None, stale_heartbeat)

        errors.wait_for("the node to be Ready", ready)

    def _kubelet_knows_its_pods(self) -> bool:
        """Until it does, `kubectl exec` and `kubectl logs` fail."""
        client = self._setup.client
        selector = f"spec.nodeName={layout.NODE_NAME},status.phase=Running"
        running = client.get(f"/api/v1/pods?fieldSelector={selector}")
        known = client.get_from_kubelet("/pods")
        return bool(running and known) and _uids(running) <= _uids(known)

    def _kubelet_reaches_containerd(self) -> bool:
        # The kubelet lists containers for this answer, and does not cache them.
        return bool(self._setup.client.get_from_kubelet("/stats/summary?only_cpu_and_memory=true"))

    def _check_alive(self, name: str) -> None:
        if not self._running(name):
            status = self._processes[name].returncode
            log = self._setup.state.log(name)
            raise errors.ClusterError(f"{name} exited with status {status}: see {log}")

    def _ready_heartbeat(self) -> str | None:
        node = self._setup.client.get(f"/api/v1/nodes/{layout.NODE_NAME}") or {}
        for condition in node.get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("Ready", "True"):
                return str(condition["lastHeartbeatTime"])
        return None


def _uids(pods: dict[str, Any]) -> set[str]:
    return {pod["metadata"]["uid"] for pod in pods["items"] or ()}
