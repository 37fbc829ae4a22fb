"""A cheap way to notice that a file was replaced, or that a folder's entries changed."""

import os

Mark = tuple[int, int, int] | None


def of(path: str) -> Mark:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns
