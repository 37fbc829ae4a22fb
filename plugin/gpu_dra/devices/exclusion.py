"""The GPUs that an operator keeps out of Kubernetes."""

import re

from gpu_dra.devices import pci
from gpu_dra.errors import PluginError

_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def parse(text: str) -> frozenset[str]:
    """UUIDs and PCI addresses, spelled as a `Gpu` spells them."""
    return frozenset(map(_identifier, text.replace(",", " ").split()))


def _identifier(entry: str) -> str:
    if match := _UUID.fullmatch(entry.lower()):
        return f"GPU-{match[1]}"
    if address := pci.parse_address(entry):
        return address
    raise PluginError(
        f"{entry!r} is neither a GPU's UUID nor a PCI address such as 0000:3b:00.0; "
        "nvidia-smi --query-gpu=uuid,pci.bus_id --format=csv prints both"
    )
