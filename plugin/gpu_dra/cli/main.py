"""`gpu-dra`. Each command imports what it runs only when it runs, to keep the daemon small."""

import functools
import sys
from pathlib import Path
from typing import Any

import click

from gpu_dra import errors
from gpu_dra.cli import flags, gates, lean
from gpu_dra.cli.settings import Settings


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, "mock"])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name != "mock":
            return super().get_command(ctx, cmd_name)
        from gpu_dra.cli.mock import mock

        return mock

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except errors.EXPECTED as error:
            raise click.ClickException(errors.explain(error)) from error


@click.group("gpu-dra", cls=_Commands)
@click.version_option(package_name="gpu-dra")
@click.help_option("-h", "--help")
def main() -> None:
    """A Kubernetes DRA kubelet plugin for NVIDIA GPUs."""


@main.command(params=[*flags.ALL])
def run(**settings: Any) -> None:
    """Run the plugin until SIGTERM."""
    if settings["consumable_shares"] and gates.CONSUMABLE_SHARES not in settings["feature_gates"]:
        raise click.UsageError("--consumable-shares needs --feature-gates ConsumableShares=true")
    with lean.importing():
        from gpu_dra.cli import daemon, service

    service.run(Settings(**settings), daemon.serve)


_MPS_FLAGS = flags.named(
    *("kubelet_plugins_directory_path", "nvidia_driver_root", "container_driver_root"),
    *("host_root", "mock", "logging_format", "verbosity"),
)


@main.command(params=[*_MPS_FLAGS, flags.SHM_SIZE])
def mps(mps_shm_size: int | None, **settings: Any) -> None:
    """Run the MPS daemons that claims ask for, until SIGTERM. They end with this process."""
    from gpu_dra.cli import mps, service

    serve = functools.partial(mps.serve, shm_bytes=mps_shm_size)
    service.run(Settings(node_name="", **settings), serve)


@main.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
def validate(files: tuple[str, ...]) -> None:
    """Check the gpu.nvidia.com configs in claims, templates and DeviceClasses.

    Each FILE is YAML or JSON. With none, or with -, it reads standard input.
    """
    from gpu_dra.cli import validate

    sys.exit(validate.run(files or ("-",)))


_STATE_FLAGS = flags.named("kubelet_plugins_directory_path", "host_root", "mock")


@main.command(params=[*_STATE_FLAGS])
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def status(as_json: bool, **settings: Any) -> None:
    """Show this node's devices, their health, and the claims and pods that hold them."""
    from gpu_dra.cli import status

    status.run(Settings(node_name="", **settings), as_json=as_json)


@main.command(params=[*flags.ALL_OPTIONAL, flags.RUNTIME_CONFIG])
def doctor(runtime_config: Path | None, **settings: Any) -> None:
    """Check this node's set-up, and say how to fix it. Give it the plugin's own flags."""
    from gpu_dra.cli.doctor import report

    sys.exit(report.run(Settings(**settings), runtime_config))


@main.command(params=[*_STATE_FLAGS])
@click.argument("device")
def clear_fault(device: str, **settings: Any) -> None:
    """Declare a GPU healthy. DEVICE is gpu-3 or gpu-vfio-0, say, or a UUID or PCI address."""
    from gpu_dra.cli import clear_fault

    clear_fault.run(Settings(node_name="", **settings), device)


@main.command()
def demo() -> None:
    """Show the plugin at work on mock GPUs. Needs no root, GPU or cluster."""
    from gpu_dra.cli import demo

    demo.run()
