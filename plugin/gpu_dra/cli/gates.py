"""`--feature-gates`, with the names of NVIDIA's Go plugin so that its settings carry over."""

from gpu_dra.errors import PluginError

CONSUMABLE_SHARES = "ConsumableShares"
DYNAMIC_MIG = "DynamicMIG"

METADATA = "DeviceMetadata"
PASSTHROUGH = "PassthroughSupport"
_AVAILABLE = {CONSUMABLE_SHARES, DYNAMIC_MIG, METADATA, PASSTHROUGH}
# Switching one of these on changes what is published, so it must not be ignored.
_UNAVAILABLE = {"DRAListTypeAttributes", "FabricManagerPartitioning"}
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
KNOWN = _AVAILABLE | _UNAVAILABLE | _WITHOUT_EFFECT
_SWITCH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def parse(text: str) -> frozenset[str]:
    """The gates that are on. Of two entries for one gate, the last counts."""
    switches = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, entry.partition("="))
        if name not in KNOWN:
            raise PluginError(
                f"{name!r} is no feature gate; the gates are {', '.join(sorted(KNOWN))}"
            )
        if value.lower() not in _SWITCH:
            raise PluginError(f"write {name}=true or {name}=false")
        switches[name] = _SWITCH[value.lower()]
    enabled = frozenset(name for name, is_on in switches.items() if is_on)
    if unavailable := sorted(enabled & _UNAVAILABLE):
        raise PluginError(f"this version has no {unavailable[0]}; set it to false")
    return enabled
