"""The objects of the stand-in API server, and the rules that the real one keeps for them."""

import copy
import threading
import uuid
from typing import Any

from gpu_dra.mock import slice_rules

Json = dict[str, Any]


class Refusal(Exception):
    def __init__(self, code: int, message: str, subject: str = "", retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = {"kind": "Status", "status": "Failure", "code": code, "message": message}
        self.status["details"] = {"name": subject}
        self.code, self.retry_after = code, retry_after


class Store:
    """Objects by their URL path. Stored ones are replaced, never modified."""

    def __init__(self) -> None:
        self.dropped: set[str] = set()
        """The fields of slices and devices whose gates are off."""
        self.minor_version = 34
        self._changed = threading.Condition()
        self._objects: dict[str, Json] = {}
        self._history: list[tuple[str, str, Json]] = []

    def get(self, path: str) -> Json:
        with self._changed:
            if path not in self._objects:
                name = path.rpartition("/")[2]
                raise Refusal(404, f"{name!r} not found", name)
            return self._objects[path]

    def select(self, collection: str, selector: str = "") -> tuple[list[Json], int]:
        """The matches, and the version that a watch can continue from."""
        with self._changed:
            stored = sorted(self._objects.items())
            found = [item for path, item in stored if _matches(path, item, collection, selector)]
            return found, len(self._history)

    def create(self, collection: str, body: Json, dry_run: bool = False) -> Json:
        item = self._admit(body)
        metadata = item["metadata"]
        metadata.setdefault("name", f"{metadata.get('generateName')}{uuid.uuid4().hex[:5]}")
        metadata["uid"] = str(uuid.uuid4())
        path = f"{collection}/{metadata['name']}"
        with self._changed:
            if path in self._objects:
                raise Refusal(409, f"{metadata['name']!r} already exists")
            return item if dry_run else self._record("ADDED", path, item)

    def replace(self, path: str, body: Json) -> Json:
        item = self._admit(body)
        with self._changed:
            old = self.get(path)["metadata"]
            if item["metadata"].get("resourceVersion") not in (None, old["resourceVersion"]):
                raise Refusal(409, "the object has been modified")
            item["metadata"]["uid"] = old["uid"]
            return self._record("MODIFIED", path, item)

    def delete(self, path: str) -> Json:
        with self._changed:
            return self._record("DELETED", path, copy.deepcopy(self.get(path)))

    def events(
        self, collection: str, selector: str, after: int, seconds: float
    ) -> tuple[list[Json], int]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._history) > after, seconds)
            events = [
                {"type": kind, "object": item}
                for kind, path, item in self._history[after:]
                if _matches(path, item, collection, selector)
            ]
            return events, len(self._history)

    def _record(self, kind: str, path: str, item: Json) -> Json:
        self._history.append((kind, path, item))
        item["metadata"]["resourceVersion"] = str(len(self._history))
        self._objects[path] = item
        if kind == "DELETED":
            del self._objects[path]
        self._changed.notify_all()
        return item

    def _admit(self, body: Json) -> Json:
        item = copy.deepcopy(body)
        if item.get("kind") == "ResourceSlice":
            slice_rules.admit(item["spec"], self.dropped)
            if problem := next(slice_rules.problems(item["spec"], self.minor_version), None):
                raise Refusal(422, problem)
        return item


def _matches(path: str, item: Json, collection: str, selector: str) -> bool:
    terms = (term.removeprefix("spec.").split("=") for term in selector.split(",") if term)
    in_collection = path.rpartition("/")[0] == collection
    return in_collection and all(item["spec"].get(key) == value for key, value in terms)
