"""`gpu-dra`. Each command imports what it runs only when it runs, to keep the daemon small."""

import click

from gpu_dra import errors
from gpu_dra.cli import mock, run


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except errors.EXPECTED as error:
            raise click.ClickException(errors.explain(error)) from error


@click.group("gpu-dra", cls=_Commands, commands=[run.run, mock.mock])
@click.version_option(package_name="gpu-dra")
@click.help_option("-h", "--help")
def main() -> None:
    """A Kubernetes DRA kubelet plugin for NVIDIA GPUs."""


@main.command()
def demo() -> None:
    """Show the plugin at work on mock GPUs. Needs no root, GPU or cluster."""
    from gpu_dra.cli import demo

    demo.run()
