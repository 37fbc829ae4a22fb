"""The GPU models that a mock node can have."""

from importlib import resources

import msgspec

_HOPPER = 9


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    memory_mib: int
    architecture: int
    compute_capability: tuple[int, int]
    pci_device: int
    addressing_mode: int
    mig: bool = False
    drm: bool = False
    """Whether it has card and render nodes."""

    @property
    def keeps_mig_mode_over_reboots(self) -> bool:
        return self.architecture < _HOPPER


MODELS = msgspec.toml.decode(
    resources.files(__package__).joinpath("models.toml").read_bytes(), type=dict[str, Model]
)
