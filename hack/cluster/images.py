"""Build the cluster's images from busybox, since no registry is in reach."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path

from hack.cluster import errors, layout, tools

WORKLOAD = "gpu-dra.test/busybox:latest"
# The examples name this image, for which busybox stands in.
_EXAMPLES = "ubuntu:24.04"
PAUSE = "gpu-dra.test/pause:latest"

_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# PID 1 ignores SIGTERM unless it has a handler, and a shell runs traps only while in `wait`.
_SLEEP = ["sh", "-c", "trap 'exit 0' TERM INT; sleep infinity & wait"]
_CONFIGS = {
    # CUDA images ask for every GPU in this way. The plugin has to override it.
    WORKLOAD: {"Env": [_PATH, "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": _SLEEP},
    PAUSE: {"Env": [_PATH], "Cmd": ["sleep", "infinity"]},
}
_FOLDERS = ("bin", "dev", "etc", "proc", "root", "run", "sys", "tmp", "usr", "usr/bin", "var")


def load(state: layout.State, programs: tools.Tools) -> None:
    archive = state.root / "images.tar"
    archive.write_bytes(_archive(_layer(programs.debian_bin / "busybox")))
    errors.check_output(
        programs.debian_bin / "ctr", "--namespace=k8s.io", "images", "import", "--local", archive
    )
    archive.unlink()


def _layer(busybox: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for folder in _FOLDERS:
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755
            tar.addfile(entry)
        _add_files(tar, {"bin/busybox": busybox.read_bytes()}, mode=0o755)
        _add_files(tar, {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "etc/group": b"root:x:0:\n"})
        for applet in sorted(set(errors.check_output(busybox, "--list").split()) - {"busybox"}):
            entry = tarfile.TarInfo(f"bin/{applet}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(entry)
    return buffer.getvalue()


def _archive(layer: bytes) -> bytes:
    """Pack the images as `docker save` does."""
    files = {"layer.tar": layer}
    manifest = []
    for index, (name, config) in enumerate(_CONFIGS.items()):
        image = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": config,
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"],
            },
        }
        files[f"{index}.json"] = json.dumps(image).encode()
        tags = [name, _EXAMPLES] if name == WORKLOAD else [name]
        manifest.append({"Config": f"{index}.json", "RepoTags": tags, "Layers": ["layer.tar"]})
    files["manifest.json"] = json.dumps(manifest).encode()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        _add_files(tar, files)
    return buffer.getvalue()


def _add_files(tar: tarfile.TarFile, files: Mapping[str, bytes], mode: int = 0o644) -> None:
    for name, content in files.items():
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = len(content), mode
        tar.addfile(entry, io.BytesIO(content))
