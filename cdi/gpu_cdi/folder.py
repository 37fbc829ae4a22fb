"""The files in the folder that container runtimes read specs from."""

from gpu_cdi import atomic, names

_EXTENSION = ".yaml"


def file(folder: str, kind: str, label: str) -> str:
    """The file of one spec among several of a kind, named as CDI's own library names it."""
    names.check_kind(kind)
    names.check_device(label)
    return f"{folder}/{_prefix(kind)}{label}{_EXTENSION}"


def labels(folder: str, kind: str) -> set[str]:
    """Those of the kind's specs, and of writes that a crash cut short."""
    files = (name.removesuffix(atomic.TEMPORARY_SUFFIX) for name in atomic.names(folder))
    return {
        name.removeprefix(_prefix(kind)).removesuffix(_EXTENSION)
        for name in files
        if name.startswith(_prefix(kind)) and name.endswith(_EXTENSION)
    }


def _prefix(kind: str) -> str:
    return f"{kind.replace('/', '-')}_"
