"""What a mock node's kernel does when sysfs is written, as its PCI bus's ABI describes."""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

from gpu_dra.devices import pci
from gpu_dra.devices.vfio import nodes
from gpu_dra.errors import PluginError
from gpu_dra.mock import bus, faults, openers, tree
from gpu_dra.mock.files import put
from gpu_dra.mock.functions import Failure
from gpu_dra.mock.state import Gpu, State, StateFile

OPERATIONS = ("bind", "unbind", "modprobe")
_POLL_SECONDS = 0.02


class MockKernel:
    def __init__(self, file: StateFile) -> None:
        self._file = file
        self._node = file.path.parent

    def write(self, file: Path, text: str) -> None:
        address = text.strip()
        match file.relative_to(self._node / "sys/bus/pci").parts:
            case "devices", address, "driver_override" if file.exists():
                self._change(lambda _: put(file, f"{text.strip() or bus.NO_OVERRIDE}\n"))
            case "drivers", driver, "unbind" if file.parent.exists():
                self._unbind(address, driver)
            case "drivers", driver, "bind" if file.parent.exists():
                self._bind(address, driver)
            case ("drivers_probe",):
                if not pci.driver(self._node, address):
                    self._bind(address, self._matching_driver(address))
            case _:
                raise _error(errno.ENOENT)

    def load_module(self, name: str, seconds: float) -> None:
        try:
            self._suffer("modprobe", "")
            (self._node / bus.DRIVERS / bus.MODULES[name]).mkdir(exist_ok=True)
        except (OSError, KeyError) as error:
            raise PluginError(f"modprobe ended with status 1: {error}") from error

    def users(self, node_path: str) -> list[str]:
        for gpu in self._file.read().hardware.gpus:
            if gpu.driver == "nvidia":
                paths = [f"/dev/nvidia{gpu.minor}"]
            else:
                paths = [node.path for node in nodes.of(self._node, gpu.pci_address) if node]
            if node_path in paths:
                is_open = gpu.driver == "nvidia" and openers.is_open(self._node, gpu.uuid)
                return ["a process"] * gpu.is_busy + ["an NVML session"] * is_open
        return []

    def _unbind(self, address: str, driver: str) -> None:
        if pci.driver(self._node, address) != driver:
            raise _error(errno.ENODEV)
        self._suffer("unbind", address)
        # Both drivers wait, without end, until the last user has gone.
        while (gpu := _gpu_at(self._file.read(), address)) and (
            gpu.is_busy or openers.is_open(self._node, gpu.uuid)
        ):
            time.sleep(_POLL_SECONDS)
        self._change(lambda state: move(self._node, state, address, None))

    def _bind(self, address: str, driver: str) -> None:
        if not bus.folder(self._node, address).exists() or driver != self._matching_driver(address):
            raise _error(errno.ENODEV)
        if pci.driver(self._node, address):
            raise _error(errno.EBUSY)
        self._suffer("bind", address)
        self._change(lambda state: move(self._node, state, address, driver))

    def _matching_driver(self, address: str) -> str:
        """VFIO drivers take a function only by an override."""
        override = pci.read(self._node, address, "driver_override")
        return bus.usual_driver(self._node, address) if override == bus.NO_OVERRIDE else override

    def _suffer(self, operation: str, address: str) -> None:
        gpu = _gpu_at(state := self._file.read(), address)
        try:
            faults.suffer(self._file, state, operation, gpu.uuid if gpu else None)
        except Failure as failure:
            raise _error(getattr(errno, str(failure))) from None

    def _change(self, work: Callable[[State], None]) -> None:
        with self._file.edit() as state:
            work(state)


def move(node: Path, state: State, address: str, driver: str | None) -> None:
    """Give a function another driver, or none."""
    gpu = _gpu_at(state, address)
    if gpu and gpu.driver == "nvidia":
        tree.leave_driver(node, gpu)
    bus.set_driver(node, address, driver)
    if gpu:
        if driver == "nvidia":
            # NVIDIA's driver starts afresh with it, and gives it the lowest minor that is free.
            taken = {other.minor for other in state.hardware.on_nvidia if other is not gpu}
            if (minor := min({*range(len(taken) + 1)} - taken)) != gpu.minor:
                state.minors_at_boot.setdefault(gpu.uuid, gpu.minor)
            gpu.minor = minor
            gpu.compute_mode = gpu.time_slice = "default"
            gpu.persistence_mode, gpu.instances = False, []
            state.reset_at[gpu.uuid] = time.time()
            tree.join_driver(node, gpu)
        gpu.driver = driver
        tree.write_nvidia_smi(node, state.hardware)


def _gpu_at(state: State, address: str) -> Gpu | None:
    return next((gpu for gpu in state.hardware.gpus if gpu.pci_address == address), None)


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
