"""`gpu-dra validate`: the plugin's own decoder, on manifests."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from gpu_dra import DRIVER_NAME, errors
from gpu_dra.claims import config
from gpu_dra.claims.config import ConfigError
from gpu_dra.cli import manifests, terminal
from gpu_dra.errors import PluginError

# Where each kind of object has its `config` list, beside its `requests` if it has any.
_PLACES = {
    "ResourceClaim": "spec.devices",
    "ResourceClaimTemplate": "spec.spec.devices",
    "DeviceClass": "spec",
}
_KIND_BY_CLASS = {
    "gpu.nvidia.com": "GpuConfig",
    "mig.nvidia.com": "MigDeviceConfig",
    "vfio.gpu.nvidia.com": "VfioDeviceConfig",
}


def run(names: Sequence[str]) -> int:
    """Gives the exit status."""
    checked = failed = 0
    for name in names:
        shown = "standard input" if name == "-" else terminal.printable(name)
        try:
            with click.open_file(name, "rb") as file:
                for line, document in manifests.read(file):
                    for problem in _check_document(document):
                        checked += 1
                        if problem:
                            failed += 1
                            click.echo(f"{shown}:{line}: {terminal.printable(problem)}", err=True)
        except errors.EXPECTED as error:
            failed += 1
            cause = error.strerror if isinstance(error, OSError) else error
            click.echo(f"{shown}: {terminal.printable(str(cause))}", err=True)
    if failed:
        click.echo(f"Problems: {failed}", err=True)
    else:
        click.echo(f"No problems. Configs for {DRIVER_NAME}: {checked}")
    return 1 if failed else 0


def _check_document(document: Any, implied_kind: str = "") -> Iterator[str | None]:
    """For each config its problem, or None."""
    kind = str(_get(document, "kind") or implied_kind)
    if not (kind and isinstance(document, dict)):
        yield "it is no Kubernetes object, as it has no kind"
    elif kind.endswith("List") and isinstance(items := _get(document, "items"), list):
        for item in items:  # The API server's own lists leave out their items' kind.
            yield from _check_document(item, kind.removesuffix("List"))
    elif kind in _PLACES or str(_get(document, "apiVersion")).startswith("resource.k8s.io/"):
        metadata = _get(document, "metadata")
        name = _get(metadata, "name") or _get(metadata, "generateName") or "without a name"
        title = f"{kind} {'/'.join(map(str, filter(None, [_get(metadata, 'namespace'), name])))}"
        problems = list(_check_object(document, _PLACES[kind])) if kind in _PLACES else []
        for problem in problems if any(problems) else [*problems, *_strays(document, kind)]:
            yield problem and f"{title}: {problem}"


def _strays(document: Any, kind: str) -> Iterator[str]:
    """Configs that a slip in the indentation or the kind has put where nothing reads them."""
    place = f"{_PLACES[kind]}.config[N].opaque.parameters" if kind in _PLACES else None
    for path in _paths_of_configs(document | {"status": None}, ""):
        if re.sub(r"\[\d+\]", "[N]", path) != f".{place}":
            home = f"at {place}" if place else f"in a {' or '.join(_PLACES)}"
            yield f"{path[1:]}: this config would not be read; it belongs {home}"


def _paths_of_configs(value: Any, path: str) -> Iterator[str]:
    if _is_ours(value):
        yield path
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _paths_of_configs(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _paths_of_configs(inner, f"{path}[{index}]")


def _check_object(document: Any, place: str) -> Iterator[str | None]:
    holder = _get(document, place)
    entries = _get(holder, "config") or []
    if not isinstance(entries, list):
        yield f"{place}.config: expected a list"
        return
    classes = _classes(holder)
    for index, entry in enumerate(entries):
        try:
            if _check_entry(entry, f"{place}.config[{index}]", classes):
                yield None
        except PluginError as error:
            yield str(error)


def _check_entry(entry: Any, path: str, classes: dict[str, set[str]]) -> bool:
    """Whether it is for this driver."""
    driver, parameters = _get(entry, "opaque.driver"), _get(entry, "opaque.parameters")
    if driver != DRIVER_NAME:
        # The plugin would never see it, and the pod would run without it.
        if not driver or _is_ours(parameters):
            found = f"invalid value {driver!r:.70}" if driver else "missing"
            raise ConfigError(f"{path}.opaque.driver", f"{found}; allowed: {DRIVER_NAME}")
        return False
    for where, part, allowed in (
        (path, entry, ("opaque", "requests")),
        (f"{path}.opaque", entry["opaque"], ("driver", "parameters")),
    ):
        for key in sorted(part.keys() - allowed):
            raise ConfigError(f"{where}.{key}", f"unknown field; allowed: {', '.join(allowed)}")
    kind = config.decode(parameters, f"{path}.opaque.parameters").kind
    if not isinstance(requests := _get(entry, "requests") or [], list):
        raise ConfigError(f"{path}.requests", "expected a list")
    kinds = {_KIND_BY_CLASS.get(name, kind) for names in classes.values() for name in names}
    if kinds and kind not in kinds:
        problem = f"{kind} fits none of the requests; allowed: {', '.join(sorted(kinds))}"
        raise ConfigError(f"{path}.opaque.parameters.kind", problem)
    for request in map(str, requests):
        if request not in classes:
            known = ", ".join(sorted(classes)) or "none"
            problem = f"there is no request {request!r:.70}; allowed: {known}"
            raise ConfigError(f"{path}.requests", problem)
        for name in sorted(classes[request] & _KIND_BY_CLASS.keys()):
            if kind != (fitting := _KIND_BY_CLASS[name]):
                problem = f"{kind} does not fit the class {name} of {request}; allowed: {fitting}"
                raise ConfigError(f"{path}.opaque.parameters.kind", problem)
    return True


def _is_ours(parameters: Any) -> bool:
    if not isinstance(parameters, dict) or not isinstance(kind := parameters.get("kind"), str):
        return False
    return kind in config.KINDS and str(parameters.get("apiVersion")).startswith(
        "resource.nvidia.com/"
    )


def _classes(devices: Any) -> dict[str, set[str]]:
    """The DeviceClasses that each request and subrequest may get."""
    found: dict[str, set[str]] = {}
    for request in _list(devices, "requests"):
        name = str(_get(request, "name"))
        options = _list(request, "firstAvailable")
        for option in options:
            found[f"{name}/{_get(option, 'name')}"] = {str(_get(option, "deviceClassName"))}
        choices = options or [_get(request, "exactly") or request]
        found[name] = {str(_get(choice, "deviceClassName")) for choice in choices}
    return found


def _get(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any, key: str) -> list[Any]:
    return found if isinstance(found := _get(value, key), list) else []
