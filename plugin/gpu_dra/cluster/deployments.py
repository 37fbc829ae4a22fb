"""Deletes the Deployments in which the Go plugin ran MPS daemons."""

from gpu_dra.cluster import api
from gpu_dra.deadline import Deadline


def delete(client: api.Api, namespace: str, name: str, deadline: Deadline) -> None:
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"
    deadline.check()
    try:
        client.request(
            "DELETE", path, object, seconds=min(api.REQUEST_SECONDS, deadline.remaining())
        )
    except api.StatusError as error:
        if error.code != 404:
            raise
