"""A stand-in for the API server on the loopback address, with the faults that real ones have."""

import contextlib
import http.server
import json
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import ClaimRef
from gpu_dra.cluster import node_events
from gpu_dra.cluster.api import RESOURCE_API
from gpu_dra.cluster.pool import PATH as SLICES
from gpu_dra.mock.api_store import Json, Refusal, Store

_POLL_SECONDS = 0.05


class ApiServer(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder: Path, node_name: str) -> None:
        """Writes `kubeconfig` and its token into the folder."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.node_name = node_name
        self.store = Store()
        self.store.create("/api/v1/nodes", {"metadata": {"name": node_name}})
        self.requests: list[tuple[str, str]] = []
        self.before_request: Callable[[str, str], None] = lambda method, path: None
        """Gets the method and the path. It may block, or raise `Refusal` or `ConnectionError`."""
        self.denied: set[str] = set()
        """What access reviews say no to, such as `get nodes`."""
        self.watches = _Watches()
        self.token_file = folder / "token"
        self.rotate_token()
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(self._kubeconfig()))

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_watches("drop")
        self.shutdown()
        self.server_close()

    def rotate_token(self) -> None:
        self.token = f"token-{time.monotonic_ns()}"
        self.token_file.write_text(self.token)

    def end_watches(self, fate: str) -> None:
        """Make the open watches `end`, `drop`, `stall` or `expire` with a 410. New ones work."""
        ended, self.watches = self.watches, _Watches()
        ended.fate = fate

    def slices(self) -> list[Json]:
        return self.store.select(SLICES)[0]

    def events(self) -> list[Json]:
        return self.store.select(node_events.PATH)[0]

    def delete(self, claim: ClaimRef) -> None:
        self.store.delete(
            f"{RESOURCE_API}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"
        )

    def allocate(self, name: str, *results: str | Json, config: tuple[Json, ...] = ()) -> ClaimRef:
        """Store a claim as the scheduler leaves it. A result is a device's name, or its fields."""
        base = {"request": "gpu", "driver": DRIVER_NAME, "pool": self.node_name}
        full = [base | (r if isinstance(r, dict) else {"device": r}) for r in results]
        status = {"allocation": {"devices": {"results": full, "config": config}}} if full else {}
        body = {"metadata": {"name": name, "namespace": "default"}, "status": status}
        claim = self.store.create(f"{RESOURCE_API}/namespaces/default/resourceclaims", body)
        return ClaimRef(claim["metadata"]["uid"], "default", name)

    def _kubeconfig(self) -> Json:
        return {
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "clusters": [
                {"name": "mock", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
            ],
            "users": [{"name": "mock", "user": {"tokenFile": str(self.token_file)}}],
        }


class _Watches:
    """What becomes of the watches that were opened since the last `end_watches`."""

    fate: str | None = None


class _Handler(http.server.BaseHTTPRequestHandler):
    server: ApiServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers.get("Content-Length", 0))
        if len(content := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        body = json.loads(content or "{}")
        watches = self.server.watches
        self.server.requests.append((self.command, self.path))
        try:
            self.server.before_request(self.command, self.path)
            if self.headers["Authorization"] != f"Bearer {self.server.token}":
                raise Refusal(401, "Unauthorized")
            if query.get("watch"):
                self._stream(self._events(url.path, query, watches))
            else:
                self._send(201 if self.command == "POST" else 200, self._act(url.path, query, body))
        except Refusal as refusal:
            self._send(refusal.code, refusal.status, refusal.retry_after)

    do_POST = do_PUT = do_DELETE = do_GET

    def _act(self, path: str, query: dict[str, str], body: Json) -> Json:
        store = self.server.store
        if path.endswith("/selfsubjectaccessreviews"):
            right = "{verb} {resource}".format_map(body["spec"]["resourceAttributes"])
            return {"status": {"allowed": right not in self.server.denied}}
        if self.command == "POST":
            return store.create(path, body, dry_run="dryRun" in query)
        if self.command == "PUT":
            return store.replace(path, body)
        if self.command == "DELETE":
            return store.delete(path)
        if path == "/version":
            minor = store.minor_version
            return {"major": "1", "minor": str(minor), "gitVersion": f"v1.{minor}.3"}
        if path == SLICES:
            items, version = store.select(path, query.get("fieldSelector", ""))
            return {"metadata": {"resourceVersion": str(version)}, "items": items}
        return store.get(path)

    def _events(self, path: str, query: dict[str, str], watches: _Watches) -> Iterator[Json]:
        selector = query.get("fieldSelector", "")
        end = time.monotonic() + float(query.get("timeoutSeconds", 3600))
        items, version = self.server.store.select(path, selector)
        events = [{"type": "ADDED", "object": item} for item in items]
        if "resourceVersion" in query:
            events, version = [], int(query["resourceVersion"])

        def follow(events: list[Json], version: int) -> Iterator[Json]:
            while watches.fate is None and time.monotonic() < end:
                yield from events
                events, version = self.server.store.events(path, selector, version, _POLL_SECONDS)
            if watches.fate == "expire":
                yield {"type": "ERROR", "object": Refusal(410, "too old resource version").status}
            elif watches.fate in ("drop", "stall"):
                if watches.fate == "stall":
                    self.rfile.read()  # Silent until the client gives up.
                raise ConnectionAbortedError

        return follow(events, version)

    def _send(self, code: int, body: Json, retry_after: int = 0) -> None:
        content = json.dumps(body).encode()
        self.send_response(code)
        if retry_after:
            self.send_header("Retry-After", str(retry_after))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            line = json.dumps(event).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")
