"""Just enough of an HTTP client to probe the components and create a few objects."""

import http.client
import json
import ssl
import urllib.request
from typing import Any

from hack.cluster import credentials, layout


class Api:
    def __init__(self, state: layout.State) -> None:
        self._token = credentials.admin_token(state)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=state.ca_cert)),
        )

    def answers(self, url: str) -> bool:
        """Whether a health endpoint, which needs no credentials, reports success."""
        return self._try(urllib.request.Request(url)) is not None

    def get(self, path: str) -> Any:
        """Return an object, or None if it is absent or the API server is down."""
        body = self._try(self._request(path))
        return None if body is None else json.loads(body)

    def get_from_kubelet(self, path: str) -> Any:
        """Like get(), but from the node's kubelet."""
        return self.get(f"/api/v1/nodes/{layout.NODE_NAME}/proxy{path}")

    def create(self, path: str, name: str) -> None:
        """Create an object that has nothing but a name."""
        body = json.dumps({"metadata": {"name": name}}).encode()
        self._opener.open(self._request(path, body), timeout=30).close()

    def _request(self, path: str, body: bytes | None = None) -> urllib.request.Request:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        return urllib.request.Request(layout.API_SERVER + path, body, headers)

    def _try(self, request: urllib.request.Request) -> bytes | None:
        try:
            with self._opener.open(request, timeout=5) as response:
                return bytes(response.read())
        except (OSError, http.client.HTTPException):
            return None
