"""Makes MIG partitions on demand."""

from collections.abc import Iterator

from gpu_dra import nvml
from gpu_dra.claims.demand import Demand, Need
from gpu_dra.deadline import Deadline
from gpu_dra.devices import layout
from gpu_dra.devices.step import GpuStep, Node
from gpu_dra.errors import PassingError, PluginError


def needs(demand: Demand) -> Iterator[Need]:
    uid = demand.claim.uid
    for result, device, *_ in demand.owned:
        if device.is_on_demand and (part := device.partition):
            uuid, profile = device.gpu.uuid, part.profile
            instance = MakeInstance(uid, uuid, device.name, profile.id, part.start, profile.size)
            yield Need(result, (EnableMig(uid, uuid), instance))


class EnableMig(GpuStep, frozen=True, tag="mig-mode"):
    @property
    def key(self) -> str:
        return layout.MODE_KEY

    def apply(self, node: Node, deadline: Deadline) -> None:
        modes = node.hardware.call(self.gpu_uuid, lambda handle: handle.mig.modes(), deadline)
        is_on, is_to_be_on = modes or (False, False)
        if not self.change(node):
            if is_on:
                return  # It is an administrator's, and stays.
            if is_to_be_on:
                raise PluginError(
                    f"someone's change of {self.gpu_uuid} to MIG mode is pending; "
                    "reset the GPU, or take that back with nvidia-smi -mig 0"
                )
        self.enter(node, "")
        if not (is_on and is_to_be_on):
            self._switch(node, deadline, on=True)

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        def must_switch(handle: nvml.Handle) -> bool:
            mig = handle.mig
            if not mig.is_on():
                return any(mig.modes() or ())
            if not layout.can_switch_mode(handle.architecture()):
                return False  # It was inherited before NVML had told what GPU this is.
            # With an administrator's instance in it, the mode has become theirs.
            return not mig.instances(profile.id for profile in mig.profiles())

        if node.hardware.call(self.gpu_uuid, must_switch, deadline):
            self._switch(node, deadline, on=False)

    def _switch(self, node: Node, deadline: Deadline, *, on: bool) -> None:
        try:
            node.hardware.call(self.gpu_uuid, lambda handle: handle.mig.set_mode(on), deadline)
        except nvml.NvmlError as error:
            action = f"switch MIG mode {'on' if on else 'off'} for {self.gpu_uuid}"
            raise error.explained(action) from error
        finally:
            node.inventory.want_scan(urgent=False)


class MakeInstance(GpuStep, frozen=True, tag="mig-instance"):
    """A GPU instance, and the compute instance that fills it."""

    device: str
    profile_id: int
    start: int
    size: int

    @property
    def key(self) -> str:
        return layout.instance_key(self.profile_id, self.start)

    def apply(self, node: Node, deadline: Deadline) -> None:
        found = node.hardware.call(self.gpu_uuid, self._find, deadline)
        change = self.change(node)
        if found and not layout.is_own(found, change.memo if change else None):
            node.inventory.want_scan()
            return  # An administrator has just made the same, so it serves as a static one.
        try:
            found = found or self._create(node, deadline)
            found = found if found.device else self._fill(found, node, deadline)
        except nvml.NvmlError as error:
            raise error.explained(f"make {self.device}") from error
        self.enter(node, layout.identity(found))

    def revert(self, memo: str, node: Node, deadline: Deadline) -> None:
        def destroy(handle: nvml.Handle) -> None:
            found = self._find(handle)
            if found and layout.is_own(found, memo):
                handle.mig.destroy(found)

        try:
            node.hardware.call(self.gpu_uuid, destroy, deadline)
        except nvml.NvmlError as error:
            raise error.explained(f"destroy {self.device}") from error

    def _find(self, handle: nvml.Handle) -> nvml.Instance | None:
        return handle.mig.find(self.profile_id, self.start)

    def _create(self, node: Node, deadline: Deadline) -> nvml.Instance:
        def create(handle: nvml.Handle) -> nvml.Instance:
            return handle.mig.create_gpu_instance(self.profile_id, self.start, self.size)

        self.enter(node, layout.BEING_MADE)
        try:
            return node.hardware.call(self.gpu_uuid, create, deadline)
        except nvml.NvmlError as error:
            if error.code == "INSUFFICIENT_RESOURCES":
                # Whatever has taken the place must not pass for ours in the rollback.
                self.enter(node, layout.NOT_MADE)
                node.inventory.want_scan()
            raise

    def _fill(self, empty: nvml.Instance, node: Node, deadline: Deadline) -> nvml.Instance:
        def fill(handle: nvml.Handle) -> nvml.Instance | None:
            handle.mig.fill(empty)
            return self._find(handle)

        self.enter(node, layout.being_filled(empty))
        if (made := node.hardware.call(self.gpu_uuid, fill, deadline)) is None:
            raise PassingError(f"someone destroyed {self.device} while it was being made")
        return made
