"""File trees of the host, as a process in a container sees them."""

import dataclasses
import fnmatch
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_LINKS = 40  # As in Linux.


@dataclasses.dataclass(frozen=True)
class Root:
    """A tree that is at `path` here and at `host_path` on the host.

    Methods take and return absolute paths within the tree, such as `/usr/bin/nvidia-smi`.
    """

    path: Path
    host_path: Path

    def here(self, inner: str) -> Path:
        return self.path / inner.lstrip("/")

    def on_host(self, inner: str) -> str:
        return str(self.host_path / inner.lstrip("/"))

    def resolve(self, inner: str) -> str | None:
        """Follow links as if the tree were `/`. None if nothing is there."""
        resolved, rest, links = "/", inner.split("/"), 0
        while rest:
            step = posixpath.normpath(posixpath.join(resolved, rest.pop(0)))
            local = f"{self.path}{step}"
            if not os.path.islink(local):
                if not os.path.exists(local):
                    return None
                resolved = step
                continue
            if (links := links + 1) > _MAX_LINKS:
                return None
            target = os.readlink(local)
            if target.startswith("/"):
                # An installer that ran on the host wrote the tree's own place into its links.
                resolved, target = "/", target.removeprefix(f"{self.host_path}/")
            rest[:0] = target.split("/")
        return resolved

    def names(self, folder: str) -> list[str]:
        resolved = self.resolve(folder)
        if resolved is None or not self.here(resolved).is_dir():
            return []
        return sorted(os.listdir(self.here(resolved)))

    def find(self, folders: Iterable[str], pattern: str) -> Iterator[tuple[str, str]]:
        """Each match and the file behind it. The pattern's last part may hold wildcards."""
        for folder in folders:
            parent, name = posixpath.split(posixpath.join(folder, pattern))
            for match in fnmatch.filter(self.names(parent), name) if "*" in name else [name]:
                found = posixpath.join(parent, match)
                if resolved := self.resolve(found):
                    yield found, resolved


@dataclasses.dataclass(frozen=True)
class Roots:
    driver: Root
    host: Path
    """Where the host's `proc`, `sys` and `dev` are seen."""

    @property
    def dev(self) -> Root:
        """A driver container makes its own device nodes. Other installs use the host's."""
        if self.driver.here("/dev").is_dir():
            return self.driver
        return Root(self.host, Path("/"))
