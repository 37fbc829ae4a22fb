"""Requests to the API server, each with a time limit, which lightkube's own verbs do not take."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import httpx2
import lightkube
import msgspec

from gpu_dra.cluster.connection import Connection
from gpu_dra.errors import PassingError, PluginError

T = TypeVar("T")

RESOURCE_API = "/apis/resource.k8s.io/v1"
REQUEST_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 60
_HEADERS = {
    "User-Agent": "gpu-dra",
    "Accept": "application/json",
    "Content-Type": "application/json",
}


class StatusError(PluginError):
    def __init__(self, code: int, message: str, subject: str = "") -> None:
        advice = "; check the plugin's service account and its RBAC" if code in (401, 403) else ""
        super().__init__(f"the API server answered {code}: {message}{advice}")
        self.code = code
        self.subject = subject
        """The name of the object that the answer is about."""


class _PassingStatusError(StatusError, PassingError):
    pass


class _Details(msgspec.Struct, frozen=True):
    name: str = ""


class _Status(msgspec.Struct):
    message: str
    details: _Details = _Details()


class Api:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a kubeconfig, use the pod's service account."""
        self._kubeconfig = kubeconfig
        self._connection = Connection(kubeconfig)

    def request(
        self,
        method: str,
        path: str,
        answer: type[T],
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        seconds: float = REQUEST_SECONDS,
    ) -> T:
        with self._exchange(method, path, query, body, httpx2.Timeout(seconds)) as response:
            return msgspec.json.decode(response.read(), type=answer)

    def node(self, name: str, answer: type[T]) -> T:
        try:
            return self.request("GET", f"/api/v1/nodes/{name}", answer)
        except StatusError as error:
            if error.code == 404:
                raise PluginError(f"there is no node {name}; check NODE_NAME") from error
            raise

    @contextlib.contextmanager
    def watch(
        self, path: str, event: type[T], query: Mapping[str, str], silence: float
    ) -> Iterator[Iterator[T]]:
        """Entered once the server has accepted. Fails after `silence` seconds without a byte."""
        timeout = httpx2.Timeout(REQUEST_SECONDS, read=silence)
        with self._exchange("GET", path, query, None, timeout) as response:
            yield (msgspec.json.decode(line, type=event) for line in response.iter_lines() if line)

    @contextlib.contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: object,
        timeout: httpx2.Timeout,
    ) -> Iterator[httpx2.Response]:
        used, content = self._connection, None if body is None else msgspec.json.encode(body)
        url = used.server + path
        request = httpx2.Request(method, url, params=query, content=content, headers=_HEADERS)
        try:
            with contextlib.closing(used.send(request, timeout)) as response:
                if response.status_code == 401:
                    self._replace(used)
                _check(response)
                yield response
        except httpx2.LocalProtocolError:  # Its text would put the token into the log.
            self._replace(used)
            raise PassingError("the plugin's token is not one line of text; correct it") from None
        except (httpx2.RequestError, OSError, lightkube.ConfigError) as error:
            self._replace(used)
            cause = f"{type(error).__name__}: {error}"
            suspect = "the certificates" if "CERTIFICATE" in cause else "it and the node's network"
            raise PassingError(
                f"the API server at {used.server} is unreachable ({cause}); check {suspect}"
            ) from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise PluginError(f"the API server's answer makes no sense: {error}") from error

    def _replace(self, failed: Connection) -> None:
        """Its other idle sockets may be dead too, and its certificates may have been rotated."""
        if self._connection is failed:
            with contextlib.suppress(PluginError):
                self._connection = Connection(self._kubeconfig)


def _check(response: httpx2.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        status = msgspec.json.decode(response.content, type=_Status)
    except msgspec.DecodeError:  # A proxy's page.
        status = _Status(response.text[:200])
    # A token is refused for a moment while it rotates, and while an API server starts.
    if not (response.status_code in (401, 408, 429) or response.is_server_error):
        raise StatusError(response.status_code, status.message, status.details.name)
    error = _PassingStatusError(response.status_code, status.message, status.details.name)
    with contextlib.suppress(KeyError, ValueError):
        error.pause = min(abs(int(response.headers["Retry-After"])), _LONGEST_PAUSE_SECONDS)
    raise error
