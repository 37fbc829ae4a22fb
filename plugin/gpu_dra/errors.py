"""Failures that operators read, in a log or in a pod's events."""

import errno

from gpu_cdi.errors import CdiError


class PluginError(Exception):
    """Its text names the cause and what to do."""


class PassingError(PluginError):
    """Likely to end by itself, and so worth waiting out."""

    pause = 0
    """The seconds that the other side has asked to be left alone for."""


# Anything else is a bug in the plugin.
EXPECTED = (PluginError, CdiError, OSError)

_ADVICE = {
    errno.ENOSPC: "free some space on that file system",
    errno.EDQUOT: "free some space on that file system",
    errno.EROFS: "mount that folder read-write",
}


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        advice = _ADVICE.get(error.errno or 0, "check that path and its permissions on the node")
        return f"{error.filename}: {error.strerror}; {advice}"
    if isinstance(error, EXPECTED):
        return str(error)
    return f"unexpected {error!r}; report this bug with the plugin's log"
