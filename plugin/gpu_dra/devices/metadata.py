"""The step that writes the files in which containers read their devices' attributes."""

import os
import shutil

from gpu_cdi import atomic
from gpu_dra.deadline import Deadline
from gpu_dra.devices.step import Node, Step


class WriteMetadata(Step, frozen=True, tag="metadata"):
    root: str
    contents: tuple[tuple[str, str], ...] = ()
    """Each with its request's name."""

    @property
    def file(self) -> str:
        return f"{self.root}/{self.claim_uid}"

    def file_of(self, request: str) -> str:
        return f"{self.file}/{request}.json"

    def apply(self, node: Node, deadline: Deadline) -> None:
        for request, content in self.contents:
            atomic.write(self.file_of(request), content.encode(), mode=0o644)

    def undo(self, node: Node, deadline: Deadline) -> None:
        if os.path.exists(self.file):
            shutil.rmtree(self.file)
