"""Builds deploy/Containerfile for the test cluster: python3 -m hack.image ARCHIVE.

The base is made from Debian's packages, so that no image registry is needed.
"""

import ssl
import sys
import tempfile
import tomllib
from pathlib import Path

from hack.cluster import errors, tools

_REPOSITORY = Path(__file__).parent.parent
_VERSION = tomllib.loads((_REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
# The chart's default.
NAME = f"localhost/gpu-dra:{_VERSION}"
_SUITE = "trixie"
_PACKAGES = "python3-venv,libstdc++6,ca-certificates"
_BASE = "localhost/base"


def build(archive: Path) -> None:
    errors.require({"buildah": "Debian package buildah", "mmdebstrap": "Debian package mmdebstrap"})
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:

        def buildah(*arguments: str | Path) -> str:
            storage = (f"--root={scratch}/root", f"--runroot={scratch}/run", "--storage-driver=vfs")
            return errors.check_output("buildah", *storage, *arguments).strip()

        container = buildah("from", "scratch")
        buildah("add", container, _base_files(), "/")
        buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        buildah("commit", "--rm", container, _BASE)
        buildah(
            *("build", "--isolation=chroot", "--pull-never", f"--build-arg=BASE_IMAGE={_BASE}"),
            *_trust_as_here(Path(scratch)),
            *("--file", _REPOSITORY / "deploy/Containerfile", "--tag", NAME, _REPOSITORY),
        )
        buildah("push", "--disable-compression", NAME, f"oci-archive:{archive}:{NAME}")


def _base_files() -> Path:
    files = tools.cache() / f"base-{_SUITE}-{_PACKAGES}.tar"
    if not files.exists():
        files.parent.mkdir(parents=True, exist_ok=True)
        unfinished = files.with_suffix(".unfinished.tar")
        errors.check_output(
            *("mmdebstrap", "--variant=essential", f"--include={_PACKAGES}"),
            *("--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/man/*"),
            *("--dpkgopt=path-exclude=/usr/share/locale/*", f"--keyring={tools.DEBIAN_KEYRING}"),
            *(_SUITE, unfinished, tools.debian_mirror()),
        )
        unfinished.rename(files)
    return files


def _trust_as_here(scratch: Path) -> tuple[str, ...]:
    """Behind a proxy, pip in the build needs this machine's certificate authorities."""
    authorities = ssl.get_default_verify_paths().cafile
    (scratch / "pip.conf").write_text("[global]\ncert = /run/authorities.crt\n")
    volumes = (f"{authorities}:/run/authorities.crt", f"{scratch}/pip.conf:/etc/pip.conf")
    return tuple(f"--volume={volume}:ro" for volume in volumes) if authorities else ()


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]).absolute())
    except errors.ClusterError as error:
        sys.exit(f"image: {error}")
