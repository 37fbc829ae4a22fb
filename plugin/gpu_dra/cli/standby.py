"""Keeps this plugin and NVIDIA's Go plugin from serving at the same time.

They have one driver name, so the kubelet would send each the other's calls.
"""

import contextlib
import os
import time
from pathlib import Path

from gpu_cdi import atomic
from gpu_dra import log
from gpu_dra.background import Background
from gpu_dra.claims.kubelet_state import KubeletState
from gpu_dra.events import Events
from gpu_dra.kubelet.sockets import Sockets

# The Go plugin may only be restarting, or its pod being replaced.
_LINGER_SECONDS = 5.0
_POLL_SECONDS = 0.2
_CONTAINERS = ("init-container", "gpus")
_SIGHTING = "go-plugin-pods"


def go_plugin_pod(plugin_folder: Path, kubelet: KubeletState) -> str | None:
    """Anyone can name containers so, and only a pod that was seen beside its socket counts."""
    with contextlib.suppress(FileNotFoundError):
        seen = (plugin_folder / _SIGHTING).read_text(errors="replace").split()
        return min(kubelet.pods_with(*_CONTAINERS).intersection(seen), default=None)
    return None


class Standby:
    def __init__(
        self, sockets: Sockets, kubelet: KubeletState, events: Events, background: Background
    ) -> None:
        self._sockets = sockets
        self._kubelet = kubelet
        self._events = events
        self._background = background
        self._sighted: set[str] = set()
        self.is_waiting = False

    def wait_for_turn(self) -> bool:
        """False if the plugin is stopped first."""
        if rival := self._rival():
            self.is_waiting = True
            news = "NVIDIA's Go plugin is live on this node, so gpu-dra waits until it is removed"
            log.error(news, seen_by=rival)
            self._events.warning("RivalPlugin", news)
        seen_at = time.monotonic()
        while self.is_waiting:
            if self._background.is_stopped_within(_POLL_SECONDS):
                return False
            if self._rival():
                seen_at = time.monotonic()
            self.is_waiting = time.monotonic() - seen_at < _LINGER_SECONDS
        atomic.remove(self._sockets.dra.with_name(_SIGHTING))
        return True

    def step_down_for_rival(self) -> None:
        """The next start waits for its turn, and then inherits what the rival has prepared."""
        if not self._sockets.rival():
            return
        time.sleep(_POLL_SECONDS)  # A killed instance of ours can lose its lock before its socket.
        if rival := self._sockets.rival():
            log.error("NVIDIA's Go plugin has started on this node, so gpu-dra stops", socket=rival)
            if rival == self._sockets.dra:
                os._exit(1)  # In an orderly stop, gRPC would remove what is now its socket.
            self._background.stop(1)

    def _rival(self) -> str | None:
        folder = self._sockets.dra.parent
        if socket := self._sockets.rival():
            if (pods := self._kubelet.pods_with(*_CONTAINERS)) and pods != self._sighted:
                atomic.write(folder / _SIGHTING, "\n".join(sorted(pods)).encode())
                self._sighted = pods
            return str(socket)
        return (uid := go_plugin_pod(folder, self._kubelet)) and f"pod {uid}"
