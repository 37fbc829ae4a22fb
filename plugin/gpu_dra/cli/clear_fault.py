"""`gpu-dra clear-fault`. It changes the stored health, which a running plugin picks up."""

from pathlib import Path

import click

from gpu_dra.cli.settings import Settings
from gpu_dra.devices import pci
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.health import Fault, Health
from gpu_dra.devices.scan.health_store import HealthStore
from gpu_dra.devices.scan.roster import Roster
from gpu_dra.errors import PluginError
from gpu_dra.events import Events
from gpu_dra.locks import Locks


def run(settings: Settings, device: str) -> None:
    folder = settings.plugin_folder
    boot = settings.stored_boot()
    store = HealthStore(boot.folder, Locks(folder), Events())
    gpu = _find(roster := store.roster(), device)
    name = gpu.name if gpu and gpu in roster.gpus else device.strip()  # Else another may have it.
    if gpu is None or (before := store.read(gpu.uuid).health.fault) is None:
        click.echo(f"{name} has no fault.")
    else:
        _clear(store, gpu, name, before, boot.folder)
    if gpu in roster.left:
        click.echo("It is not bound to NVIDIA's driver, or has left the bus.")


def _clear(store: HealthStore, gpu: Gpu, name: str, before: Fault, folder: Path) -> None:
    store.update(gpu, Health.cleared_by_hand)
    if not store.is_saved(gpu.uuid):
        raise PluginError(f"cannot write below {folder}; run this as the plugin's user")
    after = store.read(gpu.uuid).health
    if after.fault:
        raise PluginError(
            f"{name} stays unhealthy: {after.fault.message}; reset it, or reboot the node"
        )
    click.echo(f"Cleared the fault of {name}: {before.message}.")
    if after.symptoms:
        click.echo(
            f"This overrules the GPU, which still says: {'; '.join(after.symptoms.values())}."
        )


def _find(roster: Roster, device: str) -> Gpu | None:
    """None for a GPU that NVML has not read, which therefore has no fault."""
    wanted = device.strip().lower()
    functions = {found.name: found.address for found in roster.functions}
    address = functions.get(wanted) or pci.parse_address(wanted)
    # A name means the GPU that had it last.
    gpus = [*roster.gpus, *roster.away, *reversed(roster.left)]
    for gpu in gpus:
        if wanted in (gpu.name, gpu.uuid.lower()) or address == gpu.pci_address:
            return gpu
    if address in functions.values():
        return None
    names = ", ".join(sorted({*functions, *(gpu.name for gpu in gpus)})) or "none"
    raise PluginError(f"{device!r} is no name, UUID or PCI address of this node's GPUs ({names})")
