"""`gpu-dra clear-fault`. It changes the stored health, which a running plugin picks up."""

import click

from gpu_dra.cli.settings import Settings
from gpu_dra.devices import pci
from gpu_dra.devices.gpu import Gpu
from gpu_dra.devices.health import Health
from gpu_dra.devices.scan.health_store import HealthStore
from gpu_dra.devices.scan.roster import Roster
from gpu_dra.errors import PluginError
from gpu_dra.events import Events
from gpu_dra.locks import Locks


def run(settings: Settings, device: str) -> None:
    folder = settings.plugin_folder
    boot = settings.stored_boot()
    store = HealthStore(boot.folder, Locks(folder), Events())
    gpu = _find(store.roster(), device)
    if (before := store.read(gpu.uuid).health.fault) is None:
        click.echo(f"{gpu.name} has no fault.")
        return
    store.update(gpu, Health.cleared_by_hand)
    if not store.is_saved(gpu.uuid):
        raise PluginError(f"cannot write below {boot.folder}; run this as the plugin's user")
    after = store.read(gpu.uuid).health
    if after.fault:
        raise PluginError(
            f"{gpu.name} stays unhealthy: {after.fault.message}; reset it, or reboot the node"
        )
    click.echo(f"Cleared the fault of {gpu.name}: {before.message}.")
    if after.symptoms:
        click.echo(
            f"This overrules the GPU, which still says: {'; '.join(after.symptoms.values())}."
        )


def _find(roster: Roster, device: str) -> Gpu:
    wanted = device.strip().lower()
    address = {f.name: f.address for f in roster.functions}.get(wanted) or pci.parse_address(wanted)
    gpus = [*roster.gpus, *roster.away, *roster.left]  # A name means the GPU that has it now.
    for gpu in gpus:
        if wanted in (gpu.name, gpu.uuid.lower()) or address == gpu.pci_address:
            return gpu
    names = ", ".join(sorted({gpu.name for gpu in gpus})) or "none"
    raise PluginError(f"{device!r} is no name, UUID or PCI address of this node's GPUs ({names})")
