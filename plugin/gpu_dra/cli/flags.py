"""The flags that make up `Settings`. Their names are the Go plugin's."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpu_dra import quantity
from gpu_dra.cli import gates
from gpu_dra.cli.settings import Settings
from gpu_dra.devices import exclusion
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError


def _parsed(parse: Callable[[str], object]) -> Callable[..., object]:
    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except PluginError as error:
            raise click.BadParameter(str(error)) from error

    return callback


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise PluginError(f"{text!r} is not {what}")
        return text

    return parse


def _path(text: str) -> Path | None:
    """Absolute, because the kubelet and the runtime read these paths too."""
    return Path(os.path.abspath(text)) if text else None


def _folder(text: str) -> Path:
    if (path := _path(text)) is None:
        raise PluginError("name a folder")
    return path


def _level(text: str) -> int:
    # Manifests for Go programs write -v=4, and click keeps that sign.
    return int(_matching(r"[0-9]{1,9}", "a whole number")(text.removeprefix("=")))


def _xids(text: str) -> frozenset[int]:
    number = _matching(r"[0-9]{1,9}", "an XID's number, such as 94")
    return frozenset(int(number(entry)) for entry in text.replace(",", " ").split())


def _size(text: str) -> int | None:
    if text and not 1 << 20 <= (quantity.parse(text) or 0) <= 1 << 50:
        raise PluginError(f"{text!r} is not a size from 1Mi to 1Pi, such as 16Gi")
    return quantity.parse(text)


def _endpoint(text: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):([0-9]{1,5})", text.strip())
    if text.strip() and not (match and int(match[3]) < 1 << 16):
        raise PluginError(f"{text!r} is not HOST:PORT or :PORT, such as :8080")
    return match and (match[1] or match[2], int(match[3]))


def _flag(
    name: str, parse: Callable[[str], object], text: str, *other_variables: str, **settings: Any
) -> click.Option:
    variable = name.removeprefix("--").replace("-", "_").upper()
    settings = {"metavar": "PATH", "envvar": [variable, *other_variables], **settings}
    return click.Option(
        [name], callback=_parsed(parse), help=text, show_default=True, show_envvar=True, **settings
    )


_node_name = functools.partial(
    _flag,
    "--node-name",
    _matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a node's name: see kubectl get nodes"),
    "This node's name in Kubernetes.",
    metavar="NAME",
)
ALL: list[click.Parameter] = [
    _node_name(required=True),
    _flag("--kubeconfig", _path, "Without it, the pod's service account is used."),
    _flag(
        "--cdi-root", _folder, "Where the runtime reads CDI specs.", default=str(Settings.cdi_root)
    ),
    _flag(
        "--nvidia-driver-root",
        _folder,
        "The root of the driver's files on the host.",
        "HOST_DRIVER_ROOT",
        default=str(Settings.nvidia_driver_root),
    ),
    _flag(
        "--container-driver-root",
        _path,
        "Where the plugin sees the driver root, if not at the host's path.",
        envvar="DRIVER_ROOT_CTR_PATH",
    ),
    _flag(
        "--host-root",
        _folder,
        "Where the plugin sees the host's proc, sys and dev.",
        default=str(Settings.host_root),
    ),
    _flag(
        "--nvidia-cdi-hook-path",
        _path,
        "The host's nvidia-cdi-hook. Without it, mounts take the place of hooks.",
    ),
    _flag(
        "--nvidia-cdi-hook-source",
        _path,
        "If this file exists, it is installed on the host and used. The image sets it.",
    ),
    _flag(
        "--kubelet-registrar-directory-path",
        _folder,
        "Where the kubelet looks for plugins.",
        default=str(Settings.kubelet_registrar_directory_path),
    ),
    _flag(
        "--kubelet-plugins-directory-path",
        _folder,
        "The plugin keeps its socket and its records below this.",
        default=str(Settings.kubelet_plugins_directory_path),
    ),
    _flag(
        "--pod-uid",
        _matching(r"[A-Za-z0-9-]*", "a pod's UID"),
        "Goes into the sockets' names, so that two instances can overlap.",
        metavar="UID",
    ),
    _flag(
        "--exclude-gpus",
        exclusion.parse,
        "UUIDs or PCI addresses of GPUs not to offer, with commas between.",
        metavar="LIST",
        default="",
    ),
    _flag(
        "--additional-xids-to-ignore",
        _xids,
        "XIDs that shall not block a GPU, with commas between.",
        metavar="LIST",
        default="",
    ),
    click.Option(
        ["--evict-on-fault"],
        is_flag=True,
        envvar="EVICT_ON_FAULT",
        help="Taint a faulty GPU with NoExecute, which evicts its pods.",
        show_envvar=True,
    ),
    click.Option(
        ["--healthcheck-port"],
        type=click.IntRange(-1, 65535),
        default=Settings.healthcheck_port,
        envvar="HEALTHCHECK_PORT",
        help="For gRPC probes. -1 is off, and 0 is any free port.",
        show_default=True,
        show_envvar=True,
    ),
    _flag(
        "--http-endpoint",
        _endpoint,
        "Serve metrics here, such as on :8080.",
        metavar="HOST:PORT",
    ),
    _flag(
        "--metrics-path",
        _matching(r"/[\w./-]*", "a URL's path, such as /metrics"),
        "The metrics' path at that endpoint.",
        default=Settings.metrics_path,
    ),
    _flag(
        "--namespace",
        _matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name"),
        "Where the Go plugin ran, and so where its MPS Deployments are.",
        metavar="NAME",
        default=Settings.namespace,
    ),
    click.Option(
        ["--inherit-dynamic-mig"],
        is_flag=True,
        envvar="INHERIT_DYNAMIC_MIG",
        help="The Go plugin ran with DynamicMIG, so its claims' partitions end with them.",
        show_envvar=True,
    ),
    _flag(
        "--feature-gates",
        gates.parse,
        "NAME=true or NAME=false, with commas between.",
        metavar="LIST",
        default="",
    ),
    _flag(
        "--consumable-shares",
        Shares.parse,
        "Let claims share a device: memory, unlimited, or a number of shares.",
        metavar="MODE",
        default="disabled",
    ),
    _flag(
        "--mock",
        _path,
        "Run on this mock node, in place of the driver root and the host root.",
        envvar="GPU_DRA_MOCK",
    ),
    click.Option(
        ["--logging-format"],
        type=click.Choice(["text", "json"]),
        default="text",
        envvar="LOGGING_FORMAT",
        show_default=True,
        show_envvar=True,
    ),
    click.Option(
        ["-v", "--v", "verbosity"],
        callback=_parsed(_level),
        metavar="N",
        default="0",
        envvar="LOG_VERBOSITY",
        help="From 5 on, repeated errors are logged too.",
        show_envvar=True,
    ),
]

ALL_OPTIONAL = [_node_name(), *ALL[1:]]
RUNTIME_CONFIG = _flag(
    "--runtime-config", _path, "The host's path of the runtime's config, if it is not found."
)
SHM_SIZE = _flag(
    "--mps-shm-size",
    _size,
    "The size of each daemon's /dev/shm, such as 16Gi. Without it, half of the memory.",
    metavar="SIZE",
)


def named(*names: str) -> list[click.Parameter]:
    return [flag for flag in ALL if flag.name in names]
