"""Takes a GPU from NVIDIA's driver and gives it to VFIO.

While the step is in the journal, scans leave the GPU alone and the NVML session does not have it.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from gpu_dra import background, nvml
from gpu_dra.claims import precedence
from gpu_dra.claims.claim import Allocation, Result
from gpu_dra.claims.config import Iommu, VfioDeviceConfig
from gpu_dra.claims.demand import Demand, Given, Need
from gpu_dra.claims.part import Part, Want
from gpu_dra.deadline import Deadline
from gpu_dra.devices import pci, smi
from gpu_dra.devices.allocatable import Allocatable
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.devices.step import GpuStep, Node
from gpu_dra.devices.vfio import function, nodes
from gpu_dra.devices.vfio.drivers import Binding, Drivers
from gpu_dra.devices.vfio.function import NVIDIA_DRIVER
from gpu_dra.errors import PassingError, PluginError

T = TypeVar("T")

_POLL_SECONDS = 0.1


def needs(demand: Demand) -> Iterator[Need]:
    for result, given in passages(demand.allocation, demand.snapshot, demand.earlier):
        bind = BindVfio(demand.claim.uid, given.uuid, given.target.pci_address)
        yield Need(result, () if result.admin_access else (bind,), given)


def passages(
    allocation: Allocation, snapshot: Snapshot, earlier: Sequence[Part]
) -> Iterator[tuple[Result, Given]]:
    for result in (result for result in allocation.results if function.is_named(result.device)):
        found = snapshot.function(result.device)
        entry = precedence.winner(precedence.decode_all(allocation), result)
        iommu = Iommu()
        if entry and isinstance(entry.config, VfioDeviceConfig):
            iommu = entry.config.iommu or iommu
        prefers_iommufd, api = iommu.backend_policy == "PreferIommuFD", iommu.enable_api_device
        given = Given(
            nodes.VfioTarget(found.name, found.address, prefers_iommufd, bool(api)), found.uuid
        )
        yield result, given if result.admin_access else _held(given, found, snapshot, earlier)


def _held(
    given: Given, found: function.Function, snapshot: Snapshot, earlier: Sequence[Part]
) -> Given:
    """It also holds the GPU as NVML knows it, so that no other form of it can be had."""
    gpus = [gpu for gpu in snapshot.gpus.values() if gpu.pci_address == found.address]
    if not gpus and (fault := snapshot.faults.get(found.name)):
        raise PluginError(
            f"device {found.name} is unhealthy: {fault.message}; "
            "bind it to nvidia and reset it, or delete the pod to get another"
        )
    uuids = [found.uuid, *(gpu.uuid for gpu in [snapshot.gpu_of(found)] if gpu)]
    uuids += (part.gpu_uuid for part in earlier if part.device == found.name)
    wants = [Want(Part(uuid, found.name), {}) for uuid in dict.fromkeys(uuids)]
    return given._replace(healthy=list(map(Allocatable, gpus)), wants=wants)


class _Before(msgspec.Struct, frozen=True):
    """The defaults are for when it is not known, and equal what the Go plugin restores."""

    bindings: dict[str, Binding] = {}
    is_persistent: bool = True


class BindVfio(GpuStep, frozen=True, tag="vfio"):
    """Its `gpu_uuid` is the function's, which is known under any driver."""

    address: str

    @property
    def key(self) -> str:
        return function.JOURNAL_KEY

    def apply(self, node: Node, deadline: Deadline) -> None:
        host, change = node.roots.host, self.change(node)
        if not self._folder(node).exists():
            raise PluginError(f"{self.address} is no longer on the bus; delete the pod")
        if change is None:
            self._await_no_users(self._vfio_nodes(node), node, deadline)
        memo = change.memo if change else msgspec.json.encode(self._look(node, deadline)).decode()
        self.enter(node, memo)
        try:
            if pci.driver(host, self.address) == NVIDIA_DRIVER:
                self._vacate(_decode(memo), node, deadline)
            self._with_drivers(lambda drivers: self._to_vfio(drivers, deadline), node, deadline)
        finally:
            node.inventory.want_scan()

    def undo(self, node: Node, deadline: Deadline) -> None:
        super().undo(node, deadline)
        node.inventory.want_scan()

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        host, before = node.roots.host, _decode(memo)
        if not self._folder(node).exists():
            return
        wanted = {self.address: Binding(NVIDIA_DRIVER)} | before.bindings
        # Unbinding would wait for the virtual machine, for ever.
        is_to_move = pci.driver(host, self.address) != wanted[self.address].driver
        if is_to_move and (users := self._tenants(node)):
            raise PassingError(f"{self.address} is still open in {users}; end that")

        def restore(drivers: Drivers) -> None:
            for address in self._addresses(drivers):
                drivers.rebind(address, wanted.get(address, Binding()))
                if address not in wanted:
                    drivers.probe(address)

        self._with_drivers(restore, node, deadline)
        if before.is_persistent and pci.driver(host, self.address) == NVIDIA_DRIVER:
            smi.set_persistence(node.roots.driver, self.address, on=True)

    def is_in_use(self, node: Node) -> bool:
        return bool(self._tenants(node))

    def _tenants(self, node: Node) -> str:
        """The processes that have it open through VFIO."""
        return _users(self._vfio_nodes(node), node)

    def _look(self, node: Node, deadline: Deadline) -> _Before:
        def read(drivers: Drivers) -> dict[str, Binding]:
            return {address: drivers.binding(address) for address in self._addresses(drivers)}

        bindings = self._with_drivers(read, node, deadline)
        if bindings[self.address].driver != NVIDIA_DRIVER:
            return _Before(bindings, is_persistent=False)
        for gpu in node.inventory.snapshot.gpus.values():
            if gpu.pci_address == self.address:
                is_persistent = node.hardware.call(gpu.uuid, nvml.Handle.is_persistent, deadline)
                return _Before(bindings, is_persistent)
        node.inventory.want_scan()
        raise PassingError(f"NVML has not told of {self.address} yet")

    def _vacate(self, before: _Before, node: Node, deadline: Deadline) -> None:
        """NVIDIA's driver does not let go of a GPU that is open, and the unbind then hangs."""
        node.inventory.want_scan()
        if before.is_persistent:  # nvidia-persistenced keeps it open.
            smi.set_persistence(node.roots.driver, self.address, on=False)
        node.inventory.fresh(deadline)
        paths = [f"/dev/nvidia{minor}" for minor in pci.minors(node.roots.host, self.address)]
        paths += (f"/dev/dri/{d.name}" for d in self._folder(node).glob("drm/*"))
        self._await_no_users(paths, node, deadline)

    def _await_no_users(self, paths: Sequence[str], node: Node, deadline: Deadline) -> None:
        while users := _users(paths, node):
            if deadline.remaining() < 2 * _POLL_SECONDS:
                raise PluginError(
                    f"cannot pass {self.address} through while it is open in {users}; "
                    "end that, or if it is gpu-dra, look for another GPU on which NVML hangs"
                )
            node.inventory.want_scan(urgent=False)  # Our own session may not have closed yet.
            time.sleep(_POLL_SECONDS)

    def _to_vfio(self, drivers: Drivers, deadline: Deadline) -> None:
        # The plan has checked this too, but the wait since then may have been long.
        if obstacle := function.obstacle(drivers.host_root, self.address):
            raise PluginError(f"cannot pass {self.address} through: {obstacle}")
        for address in self._addresses(drivers):
            if not function.is_vfio_driver(pci.driver(drivers.host_root, address)):
                driver = drivers.vfio_driver(address, deadline.remaining())
                drivers.rebind(address, Binding(driver, override=driver))

    def _with_drivers(self, work: Callable[[Drivers], T], node: Node, deadline: Deadline) -> T:
        """A write that hangs keeps the lock, so no undo ends while it can still take effect."""

        def locked() -> T:
            with node.locks.hold([f"the driver of {self.address}"], deadline):
                return work(Drivers(node.roots.host, node.kernel))

        return background.within(locked, deadline, f"the kernel to rebind {self.address}")

    def _addresses(self, drivers: Drivers) -> list[str]:
        return [self.address, *function.companions(drivers.host_root, self.address)]

    def _vfio_nodes(self, node: Node) -> list[str]:
        return [found.path for found in nodes.of(node.roots.host, self.address) if found]

    def _folder(self, node: Node) -> Path:
        return node.roots.host / pci.DEVICES / self.address


def _users(paths: Sequence[str], node: Node) -> str:
    return ", ".join(sorted({user for path in paths for user in node.kernel.users(path)}))


def _decode(memo: str) -> _Before:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(memo, type=_Before)
    return _Before()
