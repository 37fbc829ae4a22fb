"""The Go plugin's `checkpoint.json`.

A claim is struck from it when it is released. So none is inherited twice, and if the Go plugin
comes back, no claim that has ended blocks a GPU.
"""

import contextlib
import dataclasses
import fcntl
import re
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpu_cdi import atomic
from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import Allocation, ClaimStatus
from gpu_dra.deadline import Deadline
from gpu_dra.devices.claim_spec import WriteSpec
from gpu_dra.errors import PluginError

NAME = "checkpoint.json"
_DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_POLL_SECONDS = 0.005
_Fields = dict[str, msgspec.Raw]


class DamagedError(PluginError):
    pass


class _Named(msgspec.Struct):
    name: str = msgspec.field(name="DeviceName")


class _Info(msgspec.Struct):
    uuid: str


class _Gpu(msgspec.Struct):
    info: _Info
    device: _Named


class Instance(msgspec.Struct):
    id: int = msgspec.field(name="giId")
    uuid: str = msgspec.field(name="migUUID")
    gpu_uuid: str = msgspec.field(name="parentUUID")


class _Mig(msgspec.Struct):
    device: _Named
    concrete: Instance | None = None


class _Prepared(msgspec.Struct):
    gpu: _Gpu | None = None
    mig: _Mig | None = None
    vfio: _Gpu | None = None


class _Applied(msgspec.Struct, frozen=True):
    daemon_id: str = msgspec.field(default="", name="mpsControlDaemonID")
    time_slice: bool | None = msgspec.field(default=None, name="timeSliceApplied")


class Group(msgspec.Struct, rename="camel"):
    """The devices that have one config."""

    devices: list[_Prepared] | None = None
    config_state: _Applied = _Applied()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(found.device.name for d in self.devices or () if (found := d.gpu or d.mig))


class Entry(msgspec.Struct, rename="camel"):
    status: ClaimStatus = ClaimStatus()
    prepared_devices: list[Group] | None = None
    checkpoint_state: str = "PrepareCompleted"
    """Version 1 lists no others."""
    namespace: str = ""
    name: str = ""
    is_guess: bool = False
    """It is made from the claim's spec, which tells neither its requests nor its configs."""

    @property
    def allocation(self) -> Allocation:
        whole = self.status.allocated or Allocation()
        return replace(whole, results=tuple(r for r in whole.results if r.driver == DRIVER_NAME))

    @property
    def devices(self) -> set[str]:
        return {result.device for result in self.allocation.results}

    @property
    def is_complete(self) -> bool:
        return self.checkpoint_state != "PrepareStarted"

    @property
    def groups(self) -> list[Group]:
        return self.prepared_devices or []

    @property
    def instances(self) -> dict[str, Instance]:
        found = (device.mig for group in self.groups for device in group.devices or ())
        return {mig.device.name: mig.concrete for mig in found if mig and mig.concrete}

    @property
    def gpu_uuids(self) -> dict[str, str]:
        """By the name of the device."""
        found = (
            device.gpu or device.vfio for group in self.groups for device in group.devices or ()
        )
        whole = {gpu.device.name: gpu.info.uuid for gpu in found if gpu}
        return whole | {name: instance.gpu_uuid for name, instance in self.instances.items()}


class _Version(msgspec.Struct):
    claims: dict[str, Entry] | None = msgspec.field(default=None, name="preparedClaims")
    boot_id: str = msgspec.field(default="", name="nodeBootID")


class _Versions(msgspec.Struct):
    v1: _Version | None = None
    v2: _Version | None = None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    claims: dict[str, Entry]
    is_of_this_boot: bool


def read(file: Path, host_root: Path, boot_id: str) -> Checkpoint:
    try:
        content, written_at = file.read_bytes(), file.stat().st_mtime
        versions = msgspec.json.decode(content, type=_Versions)
    except FileNotFoundError:
        return Checkpoint({}, is_of_this_boot=True)
    except _DAMAGE as error:
        raise DamagedError(f"{file} is damaged: {error}") from error
    if (newest := versions.v2 or versions.v1) is None:
        raise DamagedError(f"{file} has neither format v1 nor v2")
    # Older releases do not name the boot.
    is_current = (
        newest.boot_id == boot_id if newest.boot_id else written_at >= _booted_at(host_root)
    )
    return Checkpoint(newest.claims or {}, is_current)


def guess(spec: WriteSpec) -> Entry | None:
    """For when the checkpoint is damaged. None if the spec is not the Go plugin's."""
    text = (
        atomic.read(spec.file).decode(errors="replace") if spec.stored_annotations() == {} else ""
    )
    names = dict.fromkeys(re.findall(rf"(?m)name: {spec.claim_uid}-(gpu-[a-z0-9-]+)$", text))
    results = [{"request": "", "driver": DRIVER_NAME, "pool": "", "device": name} for name in names]
    status = msgspec.convert({"allocation": {"devices": {"results": results}}}, ClaimStatus)
    return Entry(status, is_guess=True) if names else None


def strike(file: Path, uid: str, deadline: Deadline) -> None:
    """The other claims keep their bytes: the Go plugin checks a sum over its own spelling."""

    def is_locked(_: float) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
        return False

    with file.with_name("cp.lock").open("a") as lock:
        deadline.wait(is_locked, f"other work on {file}")
        with contextlib.suppress(FileNotFoundError, *_DAMAGE):
            if uid.encode() in (content := file.read_bytes()):
                atomic.write(file, _without(content, uid))


def _without(content: bytes, uid: str) -> bytes:
    top: dict[str, object] = {**msgspec.json.decode(content, type=_Fields)}
    versions = {}
    for name in ("v1", "v2"):
        if isinstance(raw := top.pop(name, None), msgspec.Raw) and bytes(raw) != b"null":
            fields: dict[str, object] = {**(stored := msgspec.json.decode(raw, type=_Fields))}
            listed = msgspec.json.decode(stored.get("preparedClaims", b"null"), type=_Fields | None)
            fields["preparedClaims"] = left = {k: v for k, v in (listed or {}).items() if k != uid}
            if not left:
                del fields["preparedClaims"]
            versions[name] = fields
    second = versions.pop("v2", None)
    return msgspec.json.encode(
        _summed(top | versions) | ({"v2": _summed(second)} if second else {})
    )


def _summed(fields: dict[str, object]) -> dict[str, object]:
    """FNV-1a over the JSON with a sum of 0, in the form in which Go prints bytes."""
    numbers = " ".join(map(str, msgspec.json.encode(fields | {"checksum": 0})))
    total = 0x811C9DC5
    for byte in f"([]uint8)[{numbers}]".encode():
        total = (total ^ byte) * 0x01000193 & 0xFFFFFFFF
    return fields | {"checksum": total}


def _booted_at(host_root: Path) -> float:
    [seconds] = re.findall(r"(?m)^btime (\S+)", (host_root / "proc/stat").read_text())
    return float(seconds)
