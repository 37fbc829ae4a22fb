"""`gpu-dra`. Each command imports what it runs only when it runs, to keep the daemon small."""

import os
from typing import Any

import click

from gpu_dra import errors
from gpu_dra.cli import flags, mock
from gpu_dra.cli.settings import Settings


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except errors.EXPECTED as error:
            raise click.ClickException(errors.explain(error)) from error


@click.group("gpu-dra", cls=_Commands, commands=[mock.mock])
@click.version_option(package_name="gpu-dra")
@click.help_option("-h", "--help")
def main() -> None:
    """A Kubernetes DRA kubelet plugin for NVIDIA GPUs."""


@main.command(params=[*flags.ALL])
def run(**settings: Any) -> None:
    """Run the plugin until SIGTERM."""
    # The plugin's children only exec, and gRPC's fork handlers have deadlocked on such.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    from gpu_dra.cli import daemon

    daemon.run(Settings(**settings))


@main.command(params=flags.named("kubelet_plugins_directory_path", "host_root", "mock"))
@click.argument("device")
def clear_fault(device: str, **settings: Any) -> None:
    """Declare a GPU healthy. DEVICE is its name, such as gpu-3, its UUID or its PCI address."""
    from gpu_dra.cli import clear_fault

    clear_fault.run(Settings(node_name="", **settings), device)


@main.command()
def demo() -> None:
    """Show the plugin at work on mock GPUs. Needs no root, GPU or cluster."""
    from gpu_dra.cli import demo

    demo.run()
