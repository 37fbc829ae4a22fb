"""What other programs on the node know of a claim's use."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Witnesses:
    kubelet_roots: tuple[Path, ...]
    """The places at which the kubelet's folder may be seen."""
    plugin_folder: Path

    def sees_kubelet(self) -> bool:
        return any((root / "pods").is_dir() for root in self.kubelet_roots)

    def in_use(self, uids: set[str]) -> set[str]:
        """Those that the kubelet has yet to unprepare, and those of NVIDIA's Go plugin.

        The kubelet lists a claim from before its prepare until its containers have stopped and
        its unprepare has succeeded. A search for the UID works on every version of both files.
        """
        files = [root / "dra_manager_state" for root in self.kubelet_roots]
        files.append(self.plugin_folder / "checkpoint.json")
        listed = b"".join(file.read_bytes() for file in files if file.exists())
        return {uid for uid in uids if uid.encode() in listed}
