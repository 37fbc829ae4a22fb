"""The step that sets a whole GPU's compute mode."""

from typing import ClassVar

from gpu_dra import nvml
from gpu_dra.deadline import Deadline
from gpu_dra.devices.step import Node, Setting

DEFAULT = "default"
EXCLUSIVE = "exclusiveProcess"


class SetComputeMode(Setting, frozen=True, tag="compute-mode"):
    default: ClassVar[str] = DEFAULT

    @property
    def key(self) -> str:
        return "compute-mode"

    def read(self, node: Node, deadline: Deadline) -> str:
        return node.hardware.call(self.gpu_uuid, nvml.Handle.compute_mode, deadline)

    def write(self, value: str, node: Node, deadline: Deadline) -> None:
        try:
            node.hardware.call(self.gpu_uuid, lambda gpu: gpu.set_compute_mode(value), deadline)
        except nvml.NvmlError as error:
            if error.code == "NOT_SUPPORTED" and value == DEFAULT:
                return  # Such a GPU has no other mode.
            raise error.explained(f"set the compute mode of {self.gpu_uuid}") from error
