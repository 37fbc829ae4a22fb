"""What the kubelet's own files say about claims and pods."""

import contextlib
import dataclasses
import re
from pathlib import Path

import msgspec

from gpu_cdi import atomic
from gpu_dra.claims.claim import ClaimRef


class Listed(msgspec.Struct):
    uid: str = msgspec.field(name="ClaimUID")
    namespace: str = msgspec.field(name="Namespace")
    name: str = msgspec.field(name="ClaimName")
    pod_uids: dict[str, object] | None = msgspec.field(default=None, name="PodUIDs")

    @property
    def claim(self) -> ClaimRef:
        return ClaimRef(self.uid, self.namespace, self.name)


class _File(msgspec.Struct, rename="pascal"):
    data: str


class _Data(msgspec.Struct, rename="pascal"):
    claim_info_state_list: list[Listed] | None = None


@dataclasses.dataclass(frozen=True)
class KubeletState:
    roots: tuple[Path, ...]
    """The places at which the kubelet's folder may be seen."""

    def is_visible(self) -> bool:
        return any((root / "pods").is_dir() for root in self.roots)

    def pods_with(self, *containers: str) -> set[str]:
        """The UIDs of those without a claim. Their folders outlast a crash and a reboot."""
        folders = (folder for root in self.roots for folder in root.glob("pods/*/containers"))
        uids = {f.parent.name for f in folders if all((f / name).is_dir() for name in containers)}
        return uids - self.in_use(uids)

    def in_use(self, uids: set[str]) -> set[str]:
        """Those that the kubelet has yet to unprepare.

        It lists a claim from before its prepare until its containers have stopped and its
        unprepare has succeeded. A search for the UID works on every version of the file.
        """
        words = set(re.findall(rb"[\w-]+", b" ".join(self._contents())))
        return {uid for uid in uids if uid.encode() in words}

    def claims(self) -> dict[str, Listed]:
        """By UID. It only supplies names, so a file that cannot be read lists none."""
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            for content in self._contents():
                data = msgspec.json.decode(content, type=_File).data
                entries = msgspec.json.decode(data, type=_Data).claim_info_state_list
                return {entry.uid: entry for entry in entries or ()}
        return {}

    def _contents(self) -> list[bytes]:
        files = (root / "dra_manager_state" for root in self.roots)
        return [file.read_bytes() for file in files if file.exists()]


def pod_names(pod_logs: Path) -> dict[str, str]:
    """By UID, from the log folders, which are named `<namespace>_<pod>_<UID>`."""
    with contextlib.suppress(PermissionError):
        parts = (name.split("_") for name in atomic.names(pod_logs))
        return {found[2]: found[1] for found in parts if len(found) == 3}
    return {}
