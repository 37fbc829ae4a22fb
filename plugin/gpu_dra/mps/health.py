"""What is wrong with the daemons, as any process can see it."""

import time
from pathlib import Path

from gpu_dra.mps.folder import DaemonFolder


def troubles(root: Path, boot_id: str) -> dict[str, str]:
    """By device name. A daemon that has never run is its prepare's business."""
    found: dict[str, str] = {}
    for folder in DaemonFolder.all_in(root):
        if (status := folder.status()) is None:
            continue
        if status.until is None:
            message = f"its MPS daemon is down: {status.trouble}"
        elif not folder.is_running():
            message = "its MPS daemon is down; check that gpu-dra mps runs on the node"
        elif time.monotonic() < status.until:
            message = f"its MPS daemon was restarted, which ended its clients: {status.trouble}"
        else:
            continue
        # Read last, as an unprepare removes the wish first.
        if (wish := folder.wish()) and wish.boot_id == boot_id:
            found |= dict.fromkeys(wish.devices, message)
    return found
