"""The naming rules of CDI: `vendor/class=name`."""

import re

from gpu_cdi.errors import CdiError

# At least two characters each: containerd 2.1 crashes on a one-letter class.
_VENDOR = re.compile(r"[A-Za-z][\w.-]{0,251}[A-Za-z0-9]", re.ASCII)
_CLASS = re.compile(r"[A-Za-z][\w.-]{0,61}[A-Za-z0-9]", re.ASCII)
_DEVICE = re.compile(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", re.ASCII)


def check_kind(kind: str) -> None:
    vendor, _, device_class = kind.partition("/")
    if not (_VENDOR.fullmatch(vendor) and _CLASS.fullmatch(device_class)):
        raise CdiError(
            f"{kind!r} is no CDI kind: use vendor/class, each two or more letters, digits "
            "and _ - . with a letter first and a letter or digit last"
        )


def check_device(name: str) -> None:
    if not _DEVICE.fullmatch(name):
        raise CdiError(
            f"{name!r} is no CDI device name: use letters, digits and _ - . : "
            "with a letter or digit first and last"
        )


def device_id(kind: str, name: str) -> str:
    """The qualified name by which a runtime looks a device up."""
    return f"{kind}={name}"
