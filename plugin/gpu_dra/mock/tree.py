"""The files of a mock node: its driver root, and its `proc`, `sys` and `dev`."""

import contextlib
import itertools
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from gpu_cdi import atomic, libraries
from gpu_dra.mock import bus, openers
from gpu_dra.mock.boards import Place
from gpu_dra.mock.files import link, put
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

_CONTROL_NODES = {
    "nvidiactl": "195:255",
    "nvidia-modeset": "195:254",
    "nvidia-uvm": "509:0",
    "nvidia-uvm-tools": "509:1",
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


def write(folder: Path, hardware: Hardware, places: list[Place]) -> None:
    bus.write(folder)
    write_driver(folder, hardware)
    put(folder / "proc/devices", _PROC_DEVICES)
    write_boot_id(folder)
    put(folder / "proc/driver/nvidia-caps/mig-minors", "".join(_mig_minors(len(hardware.gpus))))
    # Only root can make device nodes, so these are plain files and the numbers are in the tables.
    for name, numbers in _CONTROL_NODES.items():
        _put_node(folder, name, numbers)
    for gpu, place in zip(hardware.gpus, places, strict=True):
        plug(folder, gpu, place)


def write_boot_id(folder: Path) -> None:
    put(folder / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    # Dated by the file system's clock, as the files that it is compared with are.
    booted_at = (folder / "proc/sys/kernel/random/boot_id").stat().st_mtime
    put(folder / "proc/stat", f"btime {booted_at}\n")


def write_driver(node_folder: Path, hardware: Hardware) -> None:
    root, version = node_folder / DRIVER_ROOT, hardware.driver_version
    shutil.rmtree(root, ignore_errors=True)
    put(node_folder / "sys/module/nvidia/version", f"{version}\n")
    folder = root / libraries.LOADER_FOLDERS[0].lstrip("/")
    for stem, suffixes in _LIBRARIES.items():
        target = f"{stem}.so.{version}"
        put(folder / target, f"mock {target}\n")
        for suffix in suffixes:
            link(folder / f"{stem}{suffix}", target)
            target = f"{stem}{suffix}"
    put(root / _firmware(version), "")
    put(root / "usr/bin/nvidia-smi", _nvidia_smi(node_folder, version), 0o755)
    put(root / "usr/share/glvnd/egl_vendor.d/10_nvidia.json", "{}\n")
    put(root / "usr/share/vulkan/icd.d/nvidia_icd.json", "{}\n")
    write_nvidia_smi(node_folder, hardware)
    control = f"#!/bin/sh\n{_in_python(node_folder, 'mps_control')}\n"
    put(root / "usr/bin/nvidia-cuda-mps-control", control, 0o755)
    refusal = "#!/bin/sh\necho 'the mock node runs no CUDA' >&2\nexit 1\n"
    put(root / "usr/bin/nvidia-cuda-mps-server", refusal, 0o755)


def _in_python(folder: Path, program: str) -> str:
    """The shell line that runs one of `programs`. In a container, that Python is not there."""
    python, path, node = map(
        shlex.quote, (sys.executable, str(Path(__file__).parent), str(folder.absolute()))
    )
    return f'PYTHONPATH={path} exec {python} -S -P -m programs.{program} {node} "$@"'


def write_nvidia_smi(folder: Path, hardware: Hardware) -> None:
    """Its list is in the firmware's file, which containers get and which nothing executes."""
    lines = []
    for gpu in hardware.on_nvidia:
        lines.append(f"gpu {gpu.minor} {shlex.quote(f'{gpu.specs.name} (UUID: {gpu.uuid})')}\n")
        for gi, ci in gpu.mig_devices:
            lines.append(f"mig {_capability(gpu.minor, gi.id, ci.id)} {gi.profile} {ci.uuid}\n")
    # In place, as containers have it mounted, and a new file would look like a new driver.
    path = folder / DRIVER_ROOT / _firmware(hardware.driver_version)
    with contextlib.suppress(FileNotFoundError), path.open("r+") as file:
        file.write("".join(lines).ljust(path.stat().st_size))


def _firmware(version: str) -> str:
    return f"lib/firmware/nvidia/{version}/gsp_ga10x.bin"


def _nvidia_smi(folder: Path, version: str) -> str:
    """Lists the devices whose nodes it can see, as `nvidia-smi -L` does in a container."""
    return f"""\
#!/bin/sh
case "$*" in "" | -L) ;; *) {_in_python(folder, "nvidia_smi")} ;; esac
n=0
gpu() {{ m=0; if [ -c "/dev/nvidia$1" ]; then echo "GPU $n: $2"; n=$((n + 1)); fi; }}
mig() {{
    [ -c "/dev/nvidia-caps/nvidia-cap$1" ] || return
    printf '  MIG %-11s Device %2d: (UUID: %s)\\n' "$2" "$m" "$3"; m=$((m + 1))
}}
. "${{0%/usr/bin/*}}/{_firmware(version)}"
[ "$n" -gt 0 ] || {{ echo "No devices were found"; exit 6; }}
"""


def write_capabilities(folder: Path, gpu: Gpu) -> None:
    """Each instance has an `access` file while it exists."""
    root = folder / f"proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig"
    wanted = {f"gi{gi.id}": _capability(gpu.minor, gi.id) for gi in gpu.instances}
    for gi, ci in gpu.mig_devices:
        wanted[f"gi{gi.id}/ci{ci.id}"] = _capability(gpu.minor, gi.id, ci.id)
    present = {*atomic.names(root)}
    present |= {f"{gi}/{ci}" for gi in present for ci in atomic.names(root / gi) if ci != "access"}
    for name in present - wanted.keys():
        shutil.rmtree(root / name, ignore_errors=True)
    for name in wanted.keys() - present:
        text = f"DeviceFileMinor: {wanted[name]}\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
        put(root / name / "access", text)


def _capability(minor: int, gpu_instance: int, compute_instance: int = -1) -> int:
    return 3 + 135 * minor + 9 * gpu_instance + 1 + compute_instance


def _mig_minors(gpu_count: int) -> Iterator[str]:
    """The driver's fixed table, which lists instances whether they exist or not."""
    yield "config 1\nmonitor 2\n"
    for minor, gi in itertools.product(range(gpu_count), range(15)):
        yield f"gpu{minor}/gi{gi}/access {_capability(minor, gi)}\n"
        for ci in range(8):
            yield f"gpu{minor}/gi{gi}/ci{ci}/access {_capability(minor, gi, ci)}\n"


def plug(folder: Path, gpu: Gpu, place: Place) -> None:
    bus.add(folder, place, "gpu", gpu.specs.pci_device, gpu.specs.memory_mib)
    put(openers.marker(folder, gpu.uuid), "")
    join_driver(folder, gpu)


def unplug(folder: Path, gpu: Gpu) -> None:
    if gpu.driver == "nvidia":
        leave_driver(folder, gpu)
    bus.remove(folder, gpu.pci_address)


def join_driver(folder: Path, gpu: Gpu) -> None:
    _put_node(folder, f"nvidia{gpu.minor}", f"195:{gpu.minor}")
    write_information(folder, gpu)
    drm = {"card": ("card", gpu.minor + 1), "render": ("renderD", gpu.minor + 128)}
    for kind, (name, minor) in drm.items() if gpu.specs.drm else ():
        put(bus.folder(folder, gpu.pci_address) / f"drm/{name}{minor}/dev", f"226:{minor}\n")
        put(folder / f"dev/dri/{name}{minor}", "")
        link(folder / f"dev/dri/by-path/pci-{gpu.pci_address}-{kind}", f"../{name}{minor}")


def leave_driver(folder: Path, gpu: Gpu) -> None:
    shutil.rmtree(folder / "proc/driver/nvidia/gpus" / gpu.pci_address)
    shutil.rmtree(bus.folder(folder, gpu.pci_address) / "drm", ignore_errors=True)
    for node in (folder / "dev").glob(f"dri/by-path/pci-{gpu.pci_address}-*"):
        node.unlink()


def write_information(folder: Path, gpu: Gpu) -> None:
    fields = {"Model": gpu.specs.name, "GPU UUID": gpu.uuid, "Device Minor": gpu.minor}
    lines = "".join(f"{name}: \t {value}\n" for name, value in fields.items())
    put(folder / "proc/driver/nvidia/gpus" / gpu.pci_address / "information", lines)


def _put_node(folder: Path, name: str, numbers: str) -> None:
    put(folder / "dev" / name, "")
    if not (by_numbers := folder / "dev/char" / numbers).is_symlink():
        link(by_numbers, f"../{name}")
