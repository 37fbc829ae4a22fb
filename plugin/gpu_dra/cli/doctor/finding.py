"""The outcome of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    text: str
    fix: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)


def warn(text: str, fix: str) -> Finding:
    """Pods can run, but something is missing or could not be checked."""
    return Finding("warn", text, fix)


def fail(text: str, fix: str) -> Finding:
    return Finding("FAIL", text, fix)
