"""What a claim holds of a GPU. Records and specs store it."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

NO_TERMS = "no config"


class Share(msgspec.Struct, frozen=True):
    amounts: dict[str, int]
    capacity: dict[str, int]
    """As at the first prepare, so that no change of the settings moves the share's limits."""
    terms: str
    """How the device is set up. All its shares must agree on it."""


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    gpu_uuid: str
    device: str
    start: int = 0
    size: int = 0
    """In memory slices, and 0 for the whole GPU."""
    share: Share | None = None

    @property
    def slices(self) -> range | None:
        return range(self.start, self.start + self.size) if self.size else None


class Want(NamedTuple):
    part: Part
    capacity: Mapping[str, int]
