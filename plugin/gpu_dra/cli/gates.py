"""`--feature-gates`, with the names of NVIDIA's Go plugin so that its settings carry over."""

from gpu_dra.errors import PluginError

# Switching one of these on changes what is published, so it must not be ignored.
_UNAVAILABLE = {
    "ConsumableShares",
    "DeviceMetadata",
    "DRAListTypeAttributes",
    "DynamicMIG",
    "FabricManagerPartitioning",
    "PassthroughSupport",
}
_WITHOUT_EFFECT = {
    "ComputeDomainCliques",
    "ContextualLogging",
    "CrashOnNVLinkFabricErrors",
    "HostManagedIMEXDaemon",
    "IMEXDaemonsWithDNSNames",
    "LoggingAlphaOptions",
    "LoggingBetaOptions",
    "MPSSupport",
    "NVMLDeviceHealthCheck",
    "TimeSlicingSettings",
}
_SWITCH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def check(text: str) -> None:
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, entry.partition("="))
        if name not in _UNAVAILABLE | _WITHOUT_EFFECT:
            known = ", ".join(sorted(_UNAVAILABLE | _WITHOUT_EFFECT))
            raise PluginError(f"{name!r} is no feature gate; the gates are {known}")
        if value.lower() not in _SWITCH:
            raise PluginError(f"write {name}=true or {name}=false")
        if _SWITCH[value.lower()] and name in _UNAVAILABLE:
            raise PluginError(f"this version has no {name}; set it to false")
