"""`gpu-dra status`. It asks neither the plugin, NVML nor the API server."""

from collections.abc import Iterator

import click
import msgspec

from gpu_dra.cli import overview, terminal
from gpu_dra.cli.overview import Claim, Device, Overview
from gpu_dra.cli.settings import Settings

_COLUMNS = ("DEVICE", "MODEL", "HEALTH", "SHARING", "CLAIM", "PODS")
_COLOURS = {"healthy": "green", "unhealthy": "red", "unknown": "yellow"}


def run(settings: Settings, *, as_json: bool) -> None:
    found = overview.read(settings, settings.stored_boot())
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(found)))
        return
    _print_table(found)
    notes = [f"{device.name}: {device.reason}" for device in found.devices if device.reason]
    if found.plugin != "running":
        notes.append(f"The plugin is {found.plugin}, so this is what it last saw.")
    for line in (*notes, *found.problems):
        click.echo(terminal.printable(line))


def _print_table(found: Overview) -> None:
    """Each claim keeps one line, for grep. With rich, a full node would take half as long again."""
    rows = [tuple(map(terminal.printable, row)) for d in found.devices for row in _rows(d)]
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    for row in (_COLUMNS, *rows):
        cells = list(map(str.ljust, row, widths))
        cells[2] = click.style(cells[2], fg=_COLOURS.get(row[2]))
        click.echo("  ".join(cells).rstrip())


def _rows(device: Device) -> Iterator[tuple[str, ...]]:
    start = device.name, device.profile or device.product_name or "-", device.health
    for claim in device.claims:
        yield *start, _sharing(claim) or "-", _title(claim), ",".join(claim.pods) or "-"
    if not device.claims:
        yield *start, "-", "-", "-"


def _sharing(claim: Claim) -> str:
    amounts = "".join(f" {name}={amount}" for name, amount in (claim.share or {}).items())
    share = None if claim.share is None else f"share{amounts}"
    return ", ".join(filter(None, (claim.sharing, share, "admin access" * claim.admin_access)))


def _title(claim: Claim) -> str:
    name = f"{claim.namespace}/{claim.name}" if claim.name else claim.uid
    marks = ["inherited"] * claim.inherited + [claim.state] * (claim.state != "prepared")
    return f"{name} ({', '.join(marks)})" if marks else name
