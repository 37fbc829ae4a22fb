"""A mock node: a folder that stands for a machine with NVIDIA GPUs."""

import contextlib
import errno
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from gpu_dra import nvml
from gpu_dra.devices import pci
from gpu_dra.errors import PluginError
from gpu_dra.mock import boards, bus, faults, kernel, layout, library, openers, tree, xid_effects
from gpu_dra.mock.boards import BOARDS, Place
from gpu_dra.mock.files import put
from gpu_dra.mock.models import MODELS
from gpu_dra.mock.programs import machine
from gpu_dra.mock.state import Fault, Gpu, Hardware, State, StateFile

# Minors 254 and 255 belong to the control nodes.
MAX_GPUS = 254
_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control")


class MockNode:
    """Like hardware, the node outlives this object, and any process can change it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._file = StateFile(self.folder)
        if not self._file.path.is_file():
            raise PluginError(f"{folder} is no mock node; make one with gpu-dra mock create")

    @classmethod
    def create(
        cls,
        folder: str | os.PathLike[str],
        gpus: Mapping[str, int] | Iterable[tuple[str, int]] = (),
        *,
        board: str | None = None,
        exist_ok: bool = False,
    ) -> Self:
        """`gpus` gives the count of each model, such as `{"h100": 8}`. Or name a `board`."""
        if board is not None and (gpus or board not in BOARDS):
            raise PluginError(f"give either GPUs or a board, which is one of {', '.join(BOARDS)}")
        counts = list(gpus.items() if isinstance(gpus, Mapping) else gpus)
        for model, count in counts:
            if model not in MODELS or count < 0:
                raise PluginError(f"cannot make {count} of {model!r}; use {', '.join(MODELS)}")
        if sum(count for _, count in counts) > MAX_GPUS:
            raise PluginError(f"a node has at most {MAX_GPUS} GPUs")
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        models = [model for model, count in counts for _ in range(count)]
        places = [boards.plain_slot(number) for number in range(len(models))]
        if board:
            places = list(BOARDS[board].gpus)
            models = [BOARDS[board].model] * len(places)
        hardware = Hardware(
            "580.105.08", 13000, [_gpu(models, *pair) for pair in enumerate(places)]
        )
        for gpu in hardware.gpus if board else ():
            gpu.cluster, gpu.clique = BOARDS[str(board)].cluster, BOARDS[str(board)].clique
        with (file := StateFile(path)).locked():
            if not any(path.iterdir()):
                tree.write(path, hardware, places)
                file.write(State(hardware, reset_at=_just_reset(hardware.gpus)))
            elif not (exist_ok and file.path.exists()):
                raise PluginError(f"{folder} is not empty; remove it or name a new folder")
        return cls(path)

    @property
    def driver_root(self) -> Path:
        return self.folder / tree.DRIVER_ROOT

    def show(self) -> dict[str, Any]:
        """The hardware's state as plain data."""
        return dict(msgspec.to_builtins(self._file.read().hardware))

    def library(self) -> library.Library:
        """A stand-in for `ctypes.CDLL("libnvidia-ml.so.1")`."""
        return library.Library(self._file)

    def kernel(self) -> kernel.MockKernel:
        """A stand-in for writes to sysfs, `modprobe`, and the list of open files."""
        return kernel.MockKernel(self._file)

    def bind(self, gpu_uuid: str, driver: str | None) -> None:
        """Give a GPU to `nvidia`, `vfio-pci` or no driver at once, as a boot parameter would."""
        if driver not in (None, "nvidia", *bus.MODULES.values()):
            raise PluginError(f"{driver!r} is neither nvidia nor vfio-pci")
        if driver:
            (self.folder / bus.DRIVERS / driver).mkdir(exist_ok=True)
        with self._file.edit() as state:
            kernel.move(self.folder, state, state.hardware.gpu(gpu_uuid).pci_address, driver)

    def add_to_group(self, gpu_uuid: str, kind: str) -> str:
        """Put an `audio` function, a `nic` or a `bridge` into a GPU's IOMMU group."""
        with self._file.edit() as state:
            beside = bus.folder(self.folder, state.hardware.gpu(gpu_uuid).pci_address)
            ending = {"audio": "00.1", "nic": "01.0", "bridge": "02.0"}[kind]
            path = beside.with_name(beside.name[:-4] + ending)
            place = Place(str(path.relative_to(self.folder.resolve() / "sys/devices")), numa=0)
            bus.add(self.folder, place, kind, 1, group=(beside / "iommu_group").resolve().name)
        return place.address

    @contextlib.contextmanager
    def as_nvml(self) -> Iterator[None]:
        """Within the block, pynvml talks to this node."""
        nvml.use_library(self.library())
        try:
            yield
        finally:
            nvml.use_library(None)

    def lose(self, gpu_uuid: str) -> None:
        with self._file.edit() as state:
            state.hardware.gpu(gpu_uuid).lost = True

    def xid(self, device_uuid: str, code: int) -> None:
        """Raise an XID on a GPU or a MIG device, with what a driver would leave behind."""
        with self._file.edit() as state:
            gpu, instances = state.hardware.device(device_uuid)
            xid_effects.apply(gpu, code, in_instance=bool(instances))
            state.reset_at[gpu.uuid] -= 3600  # It comes after an hour of work.
            state.announce(gpu, code, instances and (instances[0].id, instances[1].id))

    def is_open(self, gpu_uuid: str) -> bool:
        """Whether some process's NVML session has the GPU open, so that a real reset would fail."""
        return openers.is_open(self.folder, self._file.read().hardware.gpu(gpu_uuid).uuid)

    def reset(self, gpu_uuid: str, *, strict: bool = False) -> None:
        with layout.changing(self._file, gpu_uuid) as (state, gpu):
            if strict and (gpu.is_busy or self.is_open(gpu_uuid)):
                raise PluginError(f"{gpu_uuid} is in use by another client")
            gpu.lost = gpu.remap_failed = False
            gpu.recovery_action = gpu.uncorrected_ecc = gpu.processes = 0
            gpu.compute_mode = gpu.time_slice = "default"
            gpu.mig_mode, gpu.instances = gpu.pending_mig_mode, []
            state.events = [event for event in state.events if event.gpu != gpu_uuid]
            state.reset_at |= _just_reset([gpu])

    def set(
        self,
        gpu_uuid: str,
        *,
        recovery_action: int | None = None,
        uncorrected_ecc: int | None = None,
        remap_failed: bool | None = None,
        processes: int | None = None,
    ) -> None:
        """Change what a GPU reports, with no XID. `processes` also works on a MIG device."""
        values = {
            "recovery_action": recovery_action,
            "uncorrected_ecc": uncorrected_ecc,
            "remap_failed": remap_failed,
            "processes": processes,
        }
        with self._file.edit() as state:
            gpu, instances = state.hardware.device(gpu_uuid)
            for name, value in values.items():
                if value is not None:
                    setattr(instances[1] if instances and name == "processes" else gpu, name, value)

    def plug(self, model: str) -> str:
        """Add a GPU with the lowest free minor and slot, and give its UUID."""
        with self._file.edit() as state:
            gpus = state.hardware.gpus
            if model not in MODELS or len(gpus) == MAX_GPUS:
                raise PluginError(
                    f"cannot add {model!r}; use {', '.join(MODELS)} on a node with room"
                )
            minor = min({*range(MAX_GPUS)} - {gpu.minor for gpu in gpus})
            taken = {gpu.pci_address for gpu in gpus}
            place = next(
                p for p in map(boards.plain_slot, range(MAX_GPUS)) if p.address not in taken
            )
            new = Gpu(model, f"GPU-{uuid.uuid4()}", minor, place.address)
            state.hardware.gpus = sorted([*gpus, new], key=lambda gpu: gpu.pci_address)
            state.reset_at |= _just_reset([new])
            tree.plug(self.folder, new, place)
            tree.write_nvidia_smi(self.folder, state.hardware)
        return new.uuid

    def unplug(self, gpu_uuid: str) -> None:
        with self._file.edit() as state:
            state.hardware.gpus.remove(gpu := state.hardware.gpu(gpu_uuid))
            tree.unplug(self.folder, gpu)

    def swap_minors(self, one_uuid: str, other_uuid: str) -> None:
        with self._file.edit() as state:
            one, other = state.hardware.gpu(one_uuid), state.hardware.gpu(other_uuid)
            one.minor, other.minor = other.minor, one.minor
            for gpu in (one, other):
                tree.write_capabilities(self.folder, gpu)
                tree.write_information(self.folder, gpu)
            tree.write_nvidia_smi(self.folder, state.hardware)

    def install_driver(self, version: str) -> None:
        """Replace the driver root, as an upgrade does."""
        if not re.fullmatch(r"[0-9]+(\.[0-9]+){1,2}", version):
            raise PluginError(f"{version!r} is no driver version, such as 580.105.08")
        with self._file.edit() as state:
            state.hardware.driver_version = version
            tree.write_driver(self.folder, state.hardware)

    def mig(self, gpu_uuid: str, *profiles: str, add: bool = False, bare: bool = False) -> None:
        """Switch MIG mode on and replace the instances, or with `add` keep those that are there.

        `bare` makes GPU instances without compute instances.
        """
        with layout.changing(self._file, gpu_uuid) as (_, gpu):
            _check_mig(gpu, must_be_idle=not add or gpu.mig_mode == "disabled")
            gpu.mig_mode = gpu.pending_mig_mode = "enabled"
            gpu.instances = gpu.instances if add else []
            if not layout.arrange(gpu, profiles, bare=bare):
                raise PluginError(f"the {gpu.specs.name} has no room for {', '.join(profiles)}")

    def mig_off(self, gpu_uuid: str) -> None:
        with layout.changing(self._file, gpu_uuid) as (_, gpu):
            _check_mig(gpu, must_be_idle=True)
            gpu.mig_mode = gpu.pending_mig_mode = "disabled"
            gpu.instances = []

    def fault(
        self,
        function: str,
        *,
        error: str | None = None,
        delay: float = 0,
        gpu: str | None = None,
        times: int | None = None,
    ) -> None:
        """Make an NVML function or a program wait `delay` seconds, fail with `error`, or both."""
        if not (nvml.is_function(function) or function in (*_PROGRAMS, *kernel.OPERATIONS)):
            raise PluginError(
                f"{function!r} is no NVML function, such as nvmlDeviceGetUUID, "
                f"and not {', '.join((*_PROGRAMS, *kernel.OPERATIONS))}"
            )
        if error is not None:
            error = error.upper().removeprefix("NVML_ERROR_")
            known = [*nvml.ERROR_CODES, *([machine.DIE] if function in _PROGRAMS else [])]
            if function in kernel.OPERATIONS:
                if error not in errno.errorcode.values():
                    raise PluginError(f"{error!r} is no error of the kernel, such as EIO")
            elif error not in known:
                raise PluginError(f"{error!r} is no NVML error; use {', '.join(known)}")
        if not 0 <= delay <= 1e9 or not (error or delay):
            raise PluginError("a fault needs an error, or a delay of 0 to 1e9 seconds")
        with self._file.edit() as state:
            if gpu is not None:
                state.hardware.gpu(gpu)
            name = faults.plain_name(function)
            state.faults.append(Fault(str(uuid.uuid4()), name, error, delay, gpu, times))

    def clear_faults(self) -> None:
        with self._file.edit() as state:
            state.faults.clear()

    def reboot(self) -> None:
        with self._file.edit() as state:
            state.faults.clear()
            state.events.clear()
            for address in os.listdir(self.folder / pci.DEVICES) if state.hardware.gpus else ():
                put(bus.folder(self.folder, address) / "driver_override", f"{bus.NO_OVERRIDE}\n")
                if pci.driver(self.folder, address) != (
                    usual := bus.usual_driver(self.folder, address)
                ):
                    kernel.move(self.folder, state, address, usual)
            state.hardware.gpus = [_rebooted(gpu) for gpu in state.hardware.gpus]
            state.reset_at = _just_reset(state.hardware.gpus)
            for gpu in state.hardware.gpus:
                gpu.minor = state.minors_at_boot.pop(gpu.uuid, gpu.minor)
                tree.write_information(self.folder, gpu)
                tree.write_capabilities(self.folder, gpu)
            tree.write_nvidia_smi(self.folder, state.hardware)
            tree.write_boot_id(self.folder)


def _check_mig(gpu: Gpu, *, must_be_idle: bool) -> None:
    if not gpu.specs.profiles:
        raise PluginError(f"the {gpu.specs.name} has no MIG mode")
    if gpu.lost or (must_be_idle and gpu.is_busy):
        raise PluginError(f"{gpu.uuid} is {'lost' if gpu.lost else 'in use by another client'}")


def _gpu(models: list[str], index: int, place: Place) -> Gpu:
    # On a node of several GPUs no minor equals its index, so code that confuses them fails.
    minor = (index + max(1, len(models) // 4)) % len(models)
    return Gpu(models[index], f"GPU-{uuid.uuid4()}", minor, place.address, place.nvlink)


def _just_reset(gpus: list[Gpu]) -> dict[str, float]:
    return {gpu.uuid: time.time() for gpu in gpus}


def _rebooted(gpu: Gpu) -> Gpu:
    fresh = Gpu(
        gpu.model, gpu.uuid, gpu.minor, gpu.pci_address, gpu.nvlink, gpu.cluster, gpu.clique
    )
    if gpu.specs.stores_mig_mode:
        fresh.mig_mode = fresh.pending_mig_mode = gpu.pending_mig_mode
    return fresh
