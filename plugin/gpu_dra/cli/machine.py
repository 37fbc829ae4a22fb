"""The machine that the plugin runs on, real or mock. Nothing else tells the two apart."""

import ctypes
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from gpu_cdi.roots import Root, Roots
from gpu_dra.devices.vfio.kernel import Kernel, Linux


class Machine(msgspec.Struct, frozen=True):
    """Plain data, so that a child process can be told of it."""

    driver_root: str
    driver_root_on_host: str
    host_root: str
    is_mock: bool = False

    @classmethod
    def mock(cls, folder: Path) -> Self:
        from gpu_dra.mock import MockNode

        node = MockNode(folder)
        return cls(str(node.driver_root), str(node.driver_root), str(node.folder), is_mock=True)

    @property
    def roots(self) -> Roots:
        driver = Root(Path(self.driver_root), Path(self.driver_root_on_host))
        return Roots(driver, Path(self.host_root))

    @property
    def identity(self) -> str:
        if not self.is_mock:
            return "host"
        return f"mock-{hashlib.sha256(bytes(Path(self.host_root).resolve())).hexdigest()[:16]}"

    @property
    def can_mount(self) -> bool:
        """A mock node needs no root, and its MPS daemons then get plain folders."""
        return not self.is_mock or os.geteuid() == 0

    @property
    def load_library(self) -> Callable[[str], object]:
        if not self.is_mock:
            return ctypes.CDLL
        from gpu_dra.mock import MockNode

        return lambda _: MockNode(self.host_root).library()

    @property
    def kernel(self) -> Kernel:
        if not self.is_mock:
            return Linux(Path(self.host_root))
        from gpu_dra.mock import MockNode

        return MockNode(self.host_root).kernel()
