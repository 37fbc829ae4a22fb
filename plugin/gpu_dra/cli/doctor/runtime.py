"""Reads the container runtime's config, and checks that it loads our CDI specs."""

import dataclasses
import os
import posixpath
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_dra.cli.doctor import processes
from gpu_dra.cli.doctor.finding import Finding, fail, ok, warn
from gpu_dra.cli.settings import Settings
from gpu_dra.errors import PluginError

_DEFAULT_SPEC_FOLDERS = ("/etc/cdi", "/var/run/cdi")
# k3s and RKE2 hide their containerd's flags.
_CONTAINERD_CONFIGS = (
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/etc/containerd/config.toml",
)
_CRI_TABLES = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
# The first that reads CDI 0.6.0.
_OLDEST = {"containerd": (1, 7, 13), "cri-o": (1, 28, 0)}


@dataclasses.dataclass(frozen=True)
class Runtime:
    name: str
    version: tuple[int, ...]
    """Empty if it is not known."""
    config: str
    is_config_seen: bool
    options: dict[str, Any]

    @property
    def has_cdi(self) -> bool | None:
        default = self.name == "cri-o" or (self.version >= (2,) if self.version else None)
        found: bool | None = self.options.get("enable_cdi", default)
        return found

    @property
    def uses_systemd(self) -> bool:
        if self.name == "cri-o":
            return bool(self.options.get("cgroup_manager", "systemd") == "systemd")
        return bool(self.options.get("SystemdCgroup"))


def find(settings: Settings, reported: tuple[str, tuple[int, ...]], named: Path | None) -> Runtime:
    """`reported` is the Node's name and version for it, which may be empty."""
    name, version = reported
    if name == "cri-o" or (not name and any(processes.command_lines(settings.host_root, "crio"))):
        main = str(named or "/etc/crio/crio.conf")
        drop_ins = sorted(settings.on_host(f"{main}.d").glob("*"))
        tables = [_load(file) for file in (settings.on_host(main), *drop_ins) if file.is_file()]
        options = {k: v for table in tables for k, v in _at(table, "crio", "runtime").items()}
        return Runtime("cri-o", version, main, settings.on_host("/etc/crio").exists(), options)
    main = str(named or _containerd_config(settings))
    if named and not settings.on_host(named).is_file():
        raise PluginError(f"the host has no {named}; correct --runtime-config")
    options = {}
    for table in _with_imports(settings, main, set()):
        if table.get("version") == 3 and not version:
            version = (2,)
        for cri in (_at(table, "plugins", plugin) for plugin in _CRI_TABLES):
            runtimes = _at(cri, "containerd", "runtimes")
            options |= cri | {
                k: v for n in runtimes for k, v in _at(runtimes, n, "options").items()
            }
    return Runtime(name or "containerd", version, main, settings.on_host(main).is_file(), options)


def check(settings: Settings, runtime: Runtime) -> Iterator[Finding]:
    title = f"{runtime.name} {'.'.join(map(str, runtime.version))}".strip()
    restart = f"in {runtime.config}, and restart {runtime.name}"
    yield from _check_spec_folder(settings.cdi_root)
    if runtime.name not in _OLDEST:
        yield warn(f"cannot check {title}", "make sure that it has CDI on, or use containerd")
        return
    if runtime.version and runtime.version < (oldest := _OLDEST[runtime.name]):
        fix = f"upgrade it to {'.'.join(map(str, oldest))} or later"
        yield fail(f"{title} cannot read the CDI specs", fix)
    folders = runtime.options.get("cdi_spec_dirs", _DEFAULT_SPEC_FOLDERS)
    if not (isinstance(folders, list | tuple) and all(isinstance(f, str) for f in folders)):
        yield fail("cdi_spec_dirs is not a list of folders", f"correct it {restart}")
    elif _plain(settings.cdi_root) not in map(_plain, folders):
        yield fail(
            f"{title} reads specs from {', '.join(folders) or 'nowhere'}, not {settings.cdi_root}",
            f"set CDI_ROOT (cdiRoot in the chart) to one of those, or add it {restart}",
        )
    elif not runtime.is_config_seen:
        yield warn(
            f"{runtime.config} is not there, so the defaults of {title} are assumed",
            "if it has a config, name it with --runtime-config, and set HOST_ROOT",
        )
    elif runtime.has_cdi:
        yield ok(f"{title} has CDI on, and reads {settings.cdi_root}")
    if runtime.has_cdi is None:
        yield warn(
            "CDI is on only if containerd is 2.0 or later", f"set enable_cdi = true {restart}"
        )
    elif not runtime.has_cdi:
        yield fail(
            f"{title} has CDI off, so containers start without their GPUs",
            f"set enable_cdi = true {restart}",
        )


def _check_spec_folder(folder: Path) -> Iterator[Finding]:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield fail(f"cannot write specs into {folder}", "make it a folder that root can write")


def _containerd_config(settings: Settings) -> str:
    lines = processes.command_lines(settings.host_root, "containerd")
    flags = (processes.flag(words, "-c", "--config", "-config") for words in lines)
    named = (path for path in flags if path and "/docker/" not in path)
    existing = (path for path in _CONTAINERD_CONFIGS if settings.on_host(path).is_file())
    return next(named, None) or next(existing, _CONTAINERD_CONFIGS[-1])


def _with_imports(settings: Settings, path: str, seen: set[str]) -> Iterator[dict[str, Any]]:
    """Later ones win."""
    if path in seen or not (file := settings.on_host(path)).is_file():
        return
    seen.add(path)
    yield (table := _load(file))
    for pattern in imports if isinstance(imports := table.get("imports"), list) else ():
        folder, name = posixpath.split(posixpath.join(posixpath.dirname(path), str(pattern)))
        for match in sorted(settings.on_host(folder).glob(name or "*")):
            yield from _with_imports(settings, posixpath.normpath(f"{folder}/{match.name}"), seen)


def _load(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise PluginError(f"{file} is not TOML in UTF-8: {error}; correct it") from error


def _at(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        table = inner if isinstance(inner := table.get(key), dict) else {}
    return table


def _plain(folder: Path | str) -> str:
    """/var/run is a link to /run."""
    path = posixpath.normpath(folder)
    return path.removeprefix("/var") if path.startswith("/var/run/") else path
