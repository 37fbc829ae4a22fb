"""Which config holds for which of a claim's devices, by the Go plugin's rules."""

import collections
from typing import NamedTuple

from gpu_dra import DRIVER_NAME
from gpu_dra.claims import config
from gpu_dra.claims.claim import Allocation, Result
from gpu_dra.claims.config import ConfigError, DeviceConfig
from gpu_dra.devices.allocatable import type_of


class Entry(NamedTuple):
    path: str
    requests: tuple[str, ...]
    config: DeviceConfig


def decode_all(allocation: Allocation) -> list[Entry]:
    """The strongest first: a claim's before a class's, and the later before the earlier."""
    entries, counts = [], collections.Counter[str]()
    for found in sorted(allocation.config, key=lambda entry: entry.source != "FromClass"):
        owner = "the class's " if found.source == "FromClass" else ""
        path = f"{owner}config[{counts[owner]}].opaque.parameters"
        counts[owner] += 1
        if found.opaque and found.opaque.driver == DRIVER_NAME:
            decoded = config.decode(found.opaque.parameters, path)
            entries.append(Entry(path, found.requests or (), decoded))
    return entries[::-1]


def winner(entries: list[Entry], result: Result) -> Entry | None:
    """Configs are not merged. One that names no request holds only for devices of its kind."""
    kind = config.KIND_BY_TYPE[type_of(result.device)]
    for entry in entries:
        is_named = bool({result.request, result.main_request} & {*entry.requests})
        if entry.config.kind == kind and (is_named or not entry.requests):
            return entry
        if is_named:
            problem = f"{entry.config.kind} does not fit {result.device}; allowed: {kind}"
            raise ConfigError(f"{entry.path}.kind", problem)
    return None
