"""The opaque configs of NVIDIA's Go plugin, decoded strictly. Anyone may write one."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, inspect

from gpu_dra import quantity
from gpu_dra.errors import PluginError

_MIB = 1 << 20
_DEVICE_KEY = re.compile(r"[0-9]{1,2}|(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_A_LIMIT = "a quantity of 1Mi or more, such as 10Gi"

_Limit = str | int | float
_Strategy = Literal["TimeSlicing", "MPS"]


class ConfigError(PluginError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


class _Strict(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class TimeSlicingConfig(_Strict, frozen=True):
    interval: Literal["Default", "Short", "Medium", "Long"] | None = None


class MpsConfig(_Strict, frozen=True):
    default_active_thread_percentage: Annotated[int, Meta(ge=0, le=100)] | None = None
    default_pinned_device_memory_limit: _Limit | None = None
    default_per_device_pinned_memory_limit: dict[str, _Limit] | None = None
    multi_user: bool | None = None


class MigSharing(_Strict, frozen=True):
    strategy: _Strategy
    mps_config: MpsConfig | None = None


class GpuSharing(MigSharing, frozen=True):
    time_slicing_config: TimeSlicingConfig | None = None

    @property
    def interval(self) -> str | None:
        """None under another strategy."""
        named = self.time_slicing_config and self.time_slicing_config.interval
        return (named or "Default") if self.strategy == "TimeSlicing" else None


class Iommu(_Strict, frozen=True):
    backend_policy: Literal["LegacyOnly", "PreferIommuFD"] | None = None
    enable_api_device: bool | None = msgspec.field(default=None, name="enableAPIDevice")


class _Header(msgspec.Struct, frozen=True, rename="camel"):
    api_version: Literal["resource.nvidia.com/v1beta1"]
    kind: Literal["GpuConfig", "MigDeviceConfig", "VfioDeviceConfig"]


class GpuConfig(_Header, frozen=True, forbid_unknown_fields=True):
    sharing: GpuSharing | None = None


class MigDeviceConfig(_Header, frozen=True, forbid_unknown_fields=True):
    sharing: MigSharing | None = None


class VfioDeviceConfig(_Header, frozen=True, forbid_unknown_fields=True):
    iommu: Iommu | None = None


DeviceConfig = GpuConfig | MigDeviceConfig | VfioDeviceConfig
KINDS: dict[str, type[DeviceConfig]] = {
    kind.__name__: kind for kind in (GpuConfig, MigDeviceConfig, VfioDeviceConfig)
}


KIND_BY_TYPE = {"gpu": "GpuConfig", "mig": "MigDeviceConfig", "vfio": "VfioDeviceConfig"}


def decode(parameters: object, path: str) -> DeviceConfig:
    """`path` leads to the parameters, for the error."""
    kind: type[_Header] = _Header
    try:
        kind = KINDS[msgspec.convert(parameters, _Header).kind]
        config = msgspec.convert(parameters, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _explained(str(error), kind, path) from None
    if sharing := sharing_of(config):
        _check(sharing, f"{path}.sharing")
    return config


def sharing_of(config: DeviceConfig) -> MigSharing | None:
    return None if isinstance(config, VfioDeviceConfig) else config.sharing


def mebibytes(limit: str | float) -> int:
    return (quantity.parse(limit) or 0) // _MIB


def _check(sharing: MigSharing, path: str) -> None:
    """What types cannot say. Settings that would go unheeded are refused."""
    if (
        sharing.strategy == "MPS"
        and isinstance(sharing, GpuSharing)
        and sharing.time_slicing_config
    ):
        raise ConfigError(f"{path}.timeSlicingConfig", "it needs the strategy TimeSlicing")
    if (mps := sharing.mps_config) is None:
        return
    if sharing.strategy != "MPS":
        raise ConfigError(f"{path}.mpsConfig", "it needs the strategy MPS")
    limits = {
        f"{path}.mpsConfig.defaultPinnedDeviceMemoryLimit": mps.default_pinned_device_memory_limit
    }
    for key, value in (mps.default_per_device_pinned_memory_limit or {}).items():
        field = f"{path}.mpsConfig.defaultPerDevicePinnedMemoryLimit[{key[:50]!r}]"
        if not _DEVICE_KEY.fullmatch(key):
            raise ConfigError(field, "invalid key; allowed: a device's UUID, or its index from 0")
        limits[field] = value
    for field, limit in limits.items():
        if limit is not None and mebibytes(limit) < 1:
            raise ConfigError(field, f"invalid value {limit!r:.50}; allowed: {_A_LIMIT}")


def _explained(message: str, kind: type, path: str) -> ConfigError:
    """msgspec names the place and the fault. This adds what is allowed there."""
    problem, inner = re.findall(r"(?s)^(.*?)(?: - at `\$([\w.\[\]]*)`)?\Z", message)[0]
    place = inspect.type_info(kind)
    if named := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        problem, inner = "missing", f"{inner}.{named[1]}"
    for name in re.findall(r"\w+|\[", inner):
        place = _inside(place, name)
    if named := re.fullmatch(r"(?s)Object contains unknown field `(.*)`", problem):
        name = named[1][:50]
        problem, inner = "unknown field", f"{inner}.{name if name.isidentifier() else ascii(name)}"
    problem = problem.replace("Invalid enum", "invalid").replace("Expected", "expected")
    return ConfigError(f"{path}{inner}", f"{problem[:100]}; allowed: {_allowed(place)}")


def _inside(place: inspect.Type, name: str) -> inspect.Type:
    if isinstance(place, inspect.DictType):
        return place.value_type
    for field in place.fields if isinstance(place, inspect.StructType) else ():
        if field.encode_name == name:
            return field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    return place


def _allowed(place: inspect.Type) -> str:
    match place:
        case inspect.StructType(fields=fields):
            return f"an object with {', '.join(field.encode_name for field in fields)}"
        case inspect.LiteralType(values=values):
            return ", ".join(map(str, values))
        case inspect.IntType(ge=least, le=most):
            return f"a whole number from {least} to {most}"
        case inspect.BoolType():
            return "true, false"
        case inspect.DictType():
            return f"a map from a device's UUID or index to {_A_LIMIT}"
    return _A_LIMIT
