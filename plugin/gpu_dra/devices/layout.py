"""A GPU's MIG layout, and which parts of it are the plugin's own."""

from collections.abc import Sequence

import msgspec

from gpu_dra import nvml
from gpu_dra.devices.journal import Journal
from gpu_dra.errors import PassingError

MODE_KEY = "mig-mode"
# An instance's memo is one of these, then `being_filled`, and then its identity.
BEING_MADE = "being made"
NOT_MADE = "not made"
# In place of a UUID that is not known.
ANY_UUID = "being filled"

# These get a new mode only from a reset, which the plugin never does.
_NEED_A_RESET = {"Ampere", "Unknown"}
_VANISHED_MEANWHILE = {"NOT_FOUND", "INVALID_ARGUMENT", "NOT_SUPPORTED"}


class Layout(msgspec.Struct, frozen=True):
    profiles: tuple[nvml.Profile, ...] = ()
    mode_is_foreign: bool = False
    """MIG mode is on, and the plugin will not switch it off."""
    mode_is_own: bool = False
    foreign: tuple[nvml.Instance, ...] = ()
    own: tuple[nvml.Instance, ...] = ()
    obstacle: str | None = None
    """Why no instance can be made."""

    def profile_of(self, instance: nvml.Instance) -> nvml.Profile:
        [profile] = (profile for profile in self.profiles if profile.id == instance.profile_id)
        return profile


def overlap(one: range | None, other: range | None) -> bool:
    """Of two sets of memory slices, where None is the whole GPU."""
    return one is None or other is None or max(one.start, other.start) < min(one.stop, other.stop)


def instance_key(profile_id: int, start: int) -> str:
    return f"mig-{profile_id}-{start}"


def identity(instance: nvml.Instance) -> str:
    return " ".join([str(instance.id), *(compute.uuid for compute in instance.computes)])


def being_filled(instance: nvml.Instance) -> str:
    return f"{instance.id} {ANY_UUID}"


def is_own(instance: nvml.Instance, memo: str | None) -> bool:
    """It has no compute instance between the two creates, and between the two destroys."""
    if instance.computes:
        return memo in (identity(instance), being_filled(instance))
    return memo == BEING_MADE or (memo or "").startswith(f"{instance.id} ")


def read(
    mig: nvml.MigHandle, uuid: str, profiles: Sequence[nvml.Profile], journal: Journal
) -> Layout:
    # Before and after, as another process may make or destroy an instance in between.
    journals = [journal.memos(uuid)]
    is_on = mig.is_on()
    try:
        instances = mig.instances(profile.id for profile in profiles) if is_on else []
    except nvml.NvmlError as error:
        if error.code in _VANISHED_MEANWHILE:
            raise PassingError(f"its MIG layout keeps changing ({error})") from error
        raise
    journals.append(journal.memos(uuid))
    instances.sort(key=lambda instance: instance.start)
    own = tuple(
        i
        for i in instances
        if any(is_own(i, m.get(instance_key(i.profile_id, i.start))) for m in journals)
    )
    foreign = tuple(instance for instance in instances if instance not in own)
    mode_is_own = is_on and not foreign and any(MODE_KEY in memos for memos in journals)
    return Layout(tuple(profiles), is_on and not mode_is_own, mode_is_own, foreign, own)


def can_switch_mode(architecture: str) -> bool:
    return architecture not in _NEED_A_RESET


def obstacle(mig: nvml.MigHandle, architecture: str, *, is_on: bool) -> str | None:
    if mig.is_vgpu():
        return "it is a virtual GPU"
    if not (is_on or can_switch_mode(architecture)):
        return "switching MIG mode on needs a reset; stop the plugin, and run nvidia-smi -mig 1"
    return None
