"""Finds the driver's libraries, and the other names that programs load them by."""

import dataclasses
import fnmatch
import os
import posixpath
import re

from gpu_cdi.errors import CdiError
from gpu_cdi.roots import Root

_TRIPLET = f"{os.uname().machine}-linux-gnu"

# glibc searches one of these without a cache: the first on Debian's family, the second on RHEL's.
LOADER_FOLDERS = (f"/usr/lib/{_TRIPLET}", "/usr/lib64")

_FOLDERS = (
    "/",
    "/usr/lib64",
    f"/usr/lib/{_TRIPLET}",
    f"/usr/lib/{_TRIPLET}/nvidia/current",
    "/lib64",
    f"/lib/{_TRIPLET}",
    f"/lib/{_TRIPLET}/nvidia/current",
    # Talos
    "/usr/local/glibc/usr/lib",
    "/usr/local/glibc/lib",
    "/usr/local/lib",
)

# These belong to the driver but have version numbers of their own.
_OTHER_VERSIONS = ("libnvidia-nvvm70.so.*", "libnvidia-egl-*.so.*.*")

# Programs load these names whether or not the host has a link for them.
_EXPECTED_LINKS = {
    "libcuda": ("libcuda.so.1", "libcuda.so"),
    "libnvidia-ml": ("libnvidia-ml.so.1",),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so.1", "libnvidia-opticalflow.so"),
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
    "libnvidia-allocator": ("gbm/nvidia-drm_gbm.so",),
    "libnvidia-vulkan-producer": ("libnvidia-vulkan-producer.so",),
    "libglxserver_nvidia": ("libglxserver_nvidia.so",),
}


@dataclasses.dataclass(frozen=True)
class Library:
    folder: str
    name: str
    links: tuple[str, ...]
    """Other names, relative to the folder."""
    subfolder: str | None = ""
    """Its place below a loader's folder. None for a module that only X.Org loads, by path."""

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.name)


def find_nvml(root: Root) -> str:
    folders = _folders(root)
    # Without the link, the driver's installer has not run ldconfig.
    for pattern in ("libnvidia-ml.so.1", "libnvidia-ml.so.*.*"):
        for _, resolved in root.find(folders, pattern):
            return resolved
    raise CdiError(
        f"libnvidia-ml.so.1 is not under the driver root {root.path} "
        f"(tried {', '.join(_FOLDERS)} and the folders in /etc/ld.so.cache)"
    )


def find_all(root: Root, version: str) -> list[Library]:
    folders = _folders(root)
    versioned = f"*.so.{version}"
    places: list[tuple[str, tuple[str, ...], str | None]] = []
    places += [(folder, (versioned, *_OTHER_VERSIONS), "") for folder in folders]
    places += [(f"{folder}/vdpau", (versioned,), "vdpau") for folder in folders]
    xorg_modules = ("nvidia_drv.so", f"libglxserver_nvidia.so.{version}")
    places += [(folder, xorg_modules, None) for folder in _xorg_folders(folders)]

    found: dict[str, Library] = {}
    for folder, patterns, subfolder in places:
        names = root.names(folder)
        for name in (name for pattern in patterns for name in fnmatch.filter(names, pattern)):
            if path := root.resolve(f"{folder}/{name}"):
                library = _library(root, path, subfolder)
                found.setdefault(library.name, library)
    return list(found.values())


def _library(root: Root, path: str, subfolder: str | None) -> Library:
    folder, name = posixpath.split(path)
    stem = name.partition(".so")[0]
    on_host = [
        posixpath.basename(link)
        for link, target in root.find([folder], f"{stem}.so*")
        if target == path and link != path
    ]
    links = sorted({*on_host, *_EXPECTED_LINKS.get(stem, ())})
    return Library(folder, name, tuple(links), subfolder)


def _folders(root: Root) -> list[str]:
    resolved = (root.resolve(folder) for folder in (*_FOLDERS, *_cached_folders(root)))
    return list(dict.fromkeys(filter(None, resolved)))


def _cached_folders(root: Root) -> list[str]:
    """Where the root's own loader finds NVML. Its cache keeps paths as C strings."""
    cache = root.resolve("/etc/ld.so.cache")
    strings = root.here(cache).read_bytes() if cache else b""
    paths = map(os.fsdecode, re.findall(rb"(?<=\0)/[^\0]*/libnvidia-ml\.so\.1(?=\0)", strings))
    return [posixpath.dirname(path) for path in paths if _is_64_bit(root, path)]


def _is_64_bit(root: Root, path: str) -> bool:
    """The cache also lists the driver's 32-bit libraries, which have the same names."""
    if (resolved := root.resolve(path)) is None:
        return False
    with root.here(resolved).open("rb") as file:
        return file.read(5) == b"\x7fELF\x02"


def _xorg_folders(library_folders: list[str]) -> list[str]:
    modules = [f"{folder}/xorg/modules" for folder in (*library_folders, "/usr/lib")]
    return [
        *(f"{folder}/nvidia/xorg" for folder in library_folders),
        *(
            f"{folder}{updates}/{kind}"
            for folder in modules
            for updates in ("", "/updates")
            for kind in ("drivers", "extensions")
        ),
        "/usr/lib/nvidia/current",  # Debian
    ]
