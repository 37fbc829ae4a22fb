"""The GPUs that NVIDIA's device plugin hands out. The scheduler knows nothing of those."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from gpu_cdi import atomic
from gpu_dra import listeners
from gpu_dra.devices.gpu import Gpu

# Its socket is missing for a moment whenever it or the kubelet restarts.
LINGER_SECONDS = 10.0
# After a UUID, `::2` numbers a replica. GKE's plugin names the device node.
_DEVICE_ID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]{36}|nvidia\d+")


class _PodEntry(msgspec.Struct):
    pod_uid: str = msgspec.field(name="PodUID")
    by_numa_node: dict[str, list[str] | None] | None = msgspec.field(default=None, name="DeviceIDs")


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[_PodEntry] | None = None
    registered_devices: dict[str, list[str] | None] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


class DevicePlugin:
    """Any thread may ask. Each answer comes from a fresh look."""

    def __init__(self, kubelet_roots: Sequence[Path]) -> None:
        self._roots = kubelet_roots
        self._folders = [f"{root}/device-plugins" for root in kubelet_roots]
        self._last_seen: tuple[Path, float] | None = None

    def socket(self) -> Path | None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                for name in sorted(atomic.names(folder)):
                    if name.startswith("nvidia") and listeners.is_live(path := Path(folder, name)):
                        self._last_seen = path, time.monotonic()
                        return path
        last = self._last_seen
        return last[0] if last and time.monotonic() - last[1] < LINGER_SECONDS else None

    def taken(self, gpus: Iterable[Gpu]) -> dict[str, str]:
        """Why it has them, by the GPU's name. Its pods keep theirs after it has stopped."""
        socket, data = self.socket(), self._checkpoint()
        if not (socket or data.pod_device_entries):
            return {}
        names = {device_id: gpu.name for gpu in gpus for device_id in _ids(gpu)}
        taken: dict[str, str] = {}
        for entry in data.pod_device_entries or ():
            held = _resolved((entry.by_numa_node or {}).values(), names)
            if held and any((root / "pods" / entry.pod_uid).is_dir() for root in self._roots):
                reason = f"a device plugin gave it to the pod with UID {entry.pod_uid}"
                taken |= dict.fromkeys(held, f"{reason}; it is free once that pod is deleted")
        if socket:
            listed = _resolved((data.registered_devices or {}).values(), names)
            reason = f"NVIDIA's device plugin ({socket.name}) hands it out; stop that on this node"
            taken |= dict.fromkeys(listed or names.values(), reason)
        return taken

    def _checkpoint(self) -> _Data:
        """The kubelet's list of what device plugins offer, and of what their pods have."""
        for folder in self._folders:
            with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                content = atomic.read(f"{folder}/kubelet_internal_checkpoint")
                return msgspec.json.decode(content, type=_Checkpoint).data
        return _Data()


def _ids(gpu: Gpu) -> Iterator[str]:
    yield from (gpu.uuid, f"nvidia{gpu.minor}")
    for instance in gpu.layout.foreign:
        yield from (compute.uuid for compute in instance.computes)


def _resolved(lists: Iterable[list[str] | None], names: dict[str, str]) -> set[str]:
    matches = (_DEVICE_ID.match(device_id) for ids in lists for device_id in ids or ())
    return {names[match[0]] for match in matches if match and match[0] in names}
