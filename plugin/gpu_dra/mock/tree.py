"""The files of a mock node: its driver root, and its `proc`, `sys` and `dev`."""

import os
import shlex
import shutil
import uuid
from pathlib import Path

from gpu_cdi import libraries
from gpu_dra.mock import openers
from gpu_dra.mock.state import Gpu, Hardware

DRIVER_ROOT = "driver"

# Each library, and the chain of links to it.
_LIBRARIES = {
    "libcuda": (".so.1", ".so"),
    "libnvidia-ml": (".so.1", ".so"),
    "libnvidia-ptxjitcompiler": (".so.1",),
    "libnvidia-nvvm": (".so.4",),
    "libnvidia-gpucomp": (),
    "libnvidia-allocator": (".so.1",),
    "libEGL_nvidia": (".so.0",),
    "libGLX_nvidia": (".so.0",),
}

# The block section repeats a character major, and some names are prefixes of others.
_PROC_DEVICES = """\
Character devices:
  1 mem
195 nvidia
195 nvidia-modeset
195 nvidiactl
226 drm
234 nvidia-caps-imex-channels
235 nvidia-caps
509 nvidia-uvm

Block devices:
  8 sd
235 nvidia
"""


def write(folder: Path, hardware: Hardware) -> None:
    write_driver(folder, hardware)
    _put(folder / "proc/devices", _PROC_DEVICES)
    write_boot_id(folder)
    # Only root can make device nodes, so these are plain files and the numbers are in the tables.
    for node in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"):
        _put(folder / "dev" / node, "")
    for gpu in hardware.gpus:
        plug(folder, gpu)


def write_boot_id(folder: Path) -> None:
    _put(folder / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")


def write_driver(node_folder: Path, hardware: Hardware) -> None:
    root, version = node_folder / DRIVER_ROOT, hardware.driver_version
    shutil.rmtree(root, ignore_errors=True)
    folder = root / libraries.LOADER_FOLDERS[0].lstrip("/")
    for stem, suffixes in _LIBRARIES.items():
        target = f"{stem}.so.{version}"
        _put(folder / target, f"mock {target}\n")
        for suffix in suffixes:
            _link(folder / f"{stem}{suffix}", target)
            target = f"{stem}{suffix}"
    _put(root / f"lib/firmware/nvidia/{version}/gsp_ga10x.bin", "mock firmware\n")
    _put(root / "usr/share/glvnd/egl_vendor.d/10_nvidia.json", "{}\n")
    _put(root / "usr/share/vulkan/icd.d/nvidia_icd.json", "{}\n")
    write_nvidia_smi(node_folder, hardware)
    refusal = "#!/bin/sh\necho 'the mock node has no MPS' >&2\nexit 1\n"
    _put(root / "usr/bin/nvidia-cuda-mps-control", refusal, 0o755)


def write_nvidia_smi(folder: Path, hardware: Hardware) -> None:
    _put(folder / DRIVER_ROOT / "usr/bin/nvidia-smi", _nvidia_smi(hardware), 0o755)


def _nvidia_smi(hardware: Hardware) -> str:
    """Lists the GPUs whose nodes it can see, as `nvidia-smi -L` does in a container."""
    lines = [
        f"show {gpu.minor} {shlex.quote(f'{gpu.specs.name} (UUID: {gpu.uuid})')}\n"
        for gpu in hardware.gpus
    ]
    return (
        "#!/bin/sh\n"
        'case "$*" in "" | -L) ;; *) echo "the mock knows only -L" >&2; exit 2 ;; esac\n'
        "n=0\n"
        'show() { if [ -c "/dev/nvidia$1" ]; then echo "GPU $n: $2"; n=$((n + 1)); fi; }\n'
        f"{''.join(lines)}"
        '[ "$n" -gt 0 ] || { echo "No devices were found"; exit 6; }\n'
    )


def unplug(folder: Path, gpu: Gpu) -> None:
    link = folder / "sys/bus/pci/devices" / gpu.pci_address
    shutil.rmtree(link.resolve())
    link.unlink()
    (folder / "proc/driver/nvidia/gpus" / gpu.pci_address).rmdir()
    for node in (folder / "dev").glob(f"dri/by-path/pci-{gpu.pci_address}-*"):
        node.unlink()


def plug(folder: Path, gpu: Gpu) -> None:
    domain, bus, _ = gpu.pci_address.split(":")
    upstream = f"{domain}:{int(bus, 16) - 1:02x}"
    device = folder / f"sys/devices/pci{upstream}/{upstream}:01.0/{gpu.pci_address}"
    _put(device / "numa_node", f"{int(bus, 16) // 0x80}\n")
    link = folder / "sys/bus/pci/devices" / gpu.pci_address
    _link(link, os.path.relpath(device, link.parent))
    _put(folder / f"dev/nvidia{gpu.minor}", "")
    _put(openers.marker(folder, gpu.uuid), "")
    (folder / "proc/driver/nvidia/gpus" / gpu.pci_address).mkdir(parents=True)
    if gpu.specs.drm:
        for kind, name, minor in (
            ("card", "card", gpu.minor + 1),
            ("render", "renderD", gpu.minor + 128),
        ):
            _put(device / f"drm/{name}{minor}/dev", f"226:{minor}\n")
            _put(folder / f"dev/dri/{name}{minor}", "")
            _link(folder / f"dev/dri/by-path/pci-{gpu.pci_address}-{kind}", f"../{name}{minor}")


def _put(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
