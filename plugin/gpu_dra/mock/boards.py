"""How a mock node's GPUs are wired."""

from importlib import resources

import msgspec

_BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)


class Place(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    numa: int
    nvlink: int | None = None

    @property
    def address(self) -> str:
        return self.path.rpartition("/")[2]


class Board(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    gpus: tuple[Place, ...]
    cluster: str | None = None
    clique: int = 0


BOARDS = msgspec.toml.decode(
    resources.files(__package__).joinpath("boards.toml").read_bytes(), type=dict[str, Board]
)


def plain_slot(number: int) -> Place:
    """On no board: behind a root port of its own, and without NVLink."""
    domain, bus = number // len(_BUSES), _BUSES[number % len(_BUSES)]
    root = f"{domain:04x}:{bus - 1:02x}"
    return Place(f"pci{root}/{root}:01.0/{domain:04x}:{bus:02x}:00.0", bus // 0x80)
