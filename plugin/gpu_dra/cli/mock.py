"""`gpu-dra mock`."""

import json
from pathlib import Path

import click

from gpu_dra.mock import MockNode
from gpu_dra.mock.boards import BOARDS
from gpu_dra.mock.models import MODELS

_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
_uuid = click.argument("uuid")


def _counts(_: click.Context, __: click.Parameter, values: list[str]) -> list[tuple[str, int]]:
    counts = []
    for entry in (entry for value in values for entry in value.split(",")):
        model, _equals, count = map(str.strip, entry.partition("="))
        if not (count.isdecimal() and len(count) < 10):
            raise click.BadParameter(f"{entry!r} is not MODEL=N, such as h100=8")
        counts.append((model.lower(), int(count)))
    return counts


@click.group()
def mock() -> None:
    """Make and steer mock nodes, on which the plugin runs without a GPU."""


@mock.command()
@_folder
@click.option(
    "--gpus",
    metavar="MODEL=N",
    multiple=True,
    callback=_counts,
    help=f"Repeat it for a mixed node. Models: {', '.join(MODELS)}.",
)
@click.option(
    "--board", type=click.Choice(list(BOARDS)), help="GPUs with NVLink and PCIe switches."
)
@click.option("--exist-ok", is_flag=True, help="Keep a mock node that is already there.")
def create(folder: Path, gpus: list[tuple[str, int]], board: str | None, exist_ok: bool) -> None:
    """Make a mock node in a new or empty folder."""
    if bool(gpus) == bool(board):
        raise click.UsageError("give either --gpus or --board")
    MockNode.create(folder, gpus, board=board, exist_ok=exist_ok)


@mock.command()
@_folder
def show(folder: Path) -> None:
    """Print the hardware's state as JSON."""
    click.echo(json.dumps(MockNode(folder).show(), indent=2))


@mock.command()
@_folder
@_uuid
def lose(folder: Path, uuid: str) -> None:
    """Make a GPU fall off the bus."""
    MockNode(folder).lose(uuid)


@mock.command()
@_folder
@_uuid
@click.option("--strict", is_flag=True, help="Refuse a GPU that is in use, as nvidia-smi does.")
def reset(folder: Path, uuid: str, strict: bool) -> None:
    """Reset a GPU, after which it is well."""
    MockNode(folder).reset(uuid, strict=strict)


@mock.command()
@_folder
@_uuid
@click.argument("code", type=click.IntRange(1, 2**32 - 1))
def xid(folder: Path, uuid: str, code: int) -> None:
    """Raise an XID, and set the recovery action that a real driver would.

    With a MIG device's UUID, the XID is tied to that instance.
    """
    MockNode(folder).xid(uuid, code)


@mock.command()
@_folder
@_uuid
@click.argument("profiles", metavar="[PROFILE]...", nargs=-1)
@click.option("--add", is_flag=True, help="Keep the instances that are there.")
@click.option("--bare", is_flag=True, help="Make no compute instances.")
@click.option("--off", is_flag=True, help="Destroy all instances, and switch MIG mode off.")
def mig(
    folder: Path, uuid: str, profiles: tuple[str, ...], add: bool, bare: bool, off: bool
) -> None:
    """Partition a GPU as an administrator would, in place of its present instances.

    PROFILE is a name such as 3g.40gb. 3g.40gb:4 starts at memory slice 4, and 1c.3g.40gb has a
    compute instance of one slice. With none, MIG mode is on and the GPU is empty.
    """
    if not off:
        MockNode(folder).mig(
            uuid, *" ".join(profiles).replace(",", " ").split(), add=add, bare=bare
        )
    elif profiles or add or bare:
        raise click.UsageError("give --off alone")
    else:
        MockNode(folder).mig_off(uuid)


@mock.command()
@_folder
@click.argument("function", required=False)
@click.option("--error", metavar="NAME", help="Fail with this NVML error, such as IN_USE.")
@click.option("--delay", metavar="SECONDS", type=float, default=0, help="Wait first.")
@click.option("--gpu", metavar="UUID", help="Only for this GPU.")
@click.option("--times", metavar="N", type=click.IntRange(min=1), help="Only for N calls.")
@click.option("--clear", is_flag=True, help="End all faults.")
def fault(
    folder: Path,
    function: str | None,
    error: str | None,
    delay: float,
    gpu: str | None,
    times: int | None,
    clear: bool,
) -> None:
    """Make an NVML function fail or wait. Name it without its version suffix.

    FUNCTION can also be nvidia-smi or nvidia-cuda-mps-control, which --error DIE kills,
    or the kernel's bind, unbind or modprobe, with an error such as EIO.
    """
    if clear and not any((function, error, delay, gpu, times)):
        MockNode(folder).clear_faults()
    elif function and not clear:
        MockNode(folder).fault(function, error=error, delay=delay, gpu=gpu, times=times)
    else:
        raise click.UsageError("give FUNCTION with --error or --delay, or give --clear alone")


@mock.command()
@_folder
@_uuid
@click.argument("driver", type=click.Choice(["nvidia", "vfio-pci"]))
def bind(folder: Path, uuid: str, driver: str) -> None:
    """Give a GPU to a driver, as an administrator would."""
    MockNode(folder).bind(uuid, driver)


@mock.command()
@_folder
def reboot(folder: Path) -> None:
    """Give the node a new boot id, and end its volatile state."""
    MockNode(folder).reboot()
