"""Sends the plugin's news as Kubernetes events on the node."""

import time

from gpu_dra import DRIVER_NAME, log
from gpu_dra.cluster import api
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PluginError
from gpu_dra.events import Events

# Kubernetes keeps the events of nodes in this namespace.
PATH = "/api/v1/namespaces/default/events"
_SEND_SECONDS = 120.0


def send_next(client: api.Api, node_name: str, events: Events) -> None:
    event = events.unsent.get()
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    body = {
        # Named here, so that a request that is sent twice makes one event.
        "metadata": {"name": f"{node_name[:200].rstrip('.-')}.{time.time_ns():x}"},
        # As in the kubelet's own events, the UID is the name: kubectl describe looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name},
        "source": {"component": DRIVER_NAME, "host": node_name},
        "type": event.type,
        "reason": event.reason,
        "message": event.message,
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
    try:
        Deadline.after(_SEND_SECONDS).retry(lambda: client.request("POST", PATH, object, body=body))
    except PluginError as error:
        log.warning("cannot send an event", reason=event.reason, error=error)
