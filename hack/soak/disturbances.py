"""What goes wrong meanwhile. Each function ends its own trouble before it returns."""

import contextlib
import random
import time
from collections.abc import Callable

from gpu_dra.cluster import pool
from gpu_dra.mock.api_store import Refusal
from gpu_dra.mock.plugin import wait_for
from hack.soak import asks
from hack.soak.site import Site

Disturbance = Callable[[Site, random.Random], None]

_CHANGES = (
    "nvmlDeviceSetMigMode",
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
    "nvmlDeviceSetComputeMode",
)
PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control")


def refusals(site: Site, dice: random.Random) -> None:
    for name in dice.sample((*_CHANGES, *PROGRAMS, "bind", "unbind"), 3):
        error = "EIO" if "bind" in name else dice.choice(("UNKNOWN", "IN_USE"))
        site.node.fault(name, error=error, times=dice.randint(1, 4))
    _last(dice)
    site.node.clear_faults()


def hangs(site: Site, dice: random.Random) -> None:
    for name in dice.sample((*_CHANGES, *PROGRAMS, "nvmlDeviceGetMemoryInfo", "unbind"), 2):
        site.node.fault(name, delay=600, times=1)
    _last(dice)
    site.node.clear_faults()


def faulty_gpu(site: Site, dice: random.Random) -> None:
    """A reset would end the static partition, and NVML does not have a GPU that is lent."""
    name = dice.choice(sorted(site.uuids.keys() - {asks.STATIC_GPU, asks.VFIO_GPU}))
    site.resets[name] += 1
    xid = dice.choice((None, 48, 79, 119))
    site.node.xid(site.uuids[name], xid) if xid else site.node.lose(site.uuids[name])
    wait_for(lambda: site.offered().get(name), f"the taint of {name}, XID {xid}", 60)
    # A real reset takes seconds, by when the plugin has the reading that it compares with.
    wait_for(lambda: site.has_read_fault(name), f"a reading of {name}, XID {xid}", 60)
    site.node.reset(site.uuids[name])
    wait_for(lambda: site.offered().get(name) is False, f"the return of {name}, XID {xid}", 60)
    site.resets[name] += 1


def api_outage(site: Site, dice: random.Random) -> None:
    def refuse(method: str, path: str) -> None:
        raise Refusal(503, "down") if is_polite else ConnectionResetError()

    is_polite, usual = dice.random() < 0.5, site.server.before_request
    site.server.before_request = refuse
    site.server.end_watches(dice.choice(("drop", "expire")))
    _last(dice)
    site.server.rotate_token()
    site.server.before_request = usual


def deleted_slices(site: Site, dice: random.Random) -> None:
    for found in site.server.slices():
        with contextlib.suppress(Refusal):
            site.server.store.delete(f"{pool.PATH}/{found['metadata']['name']}")


def killed_plugin(site: Site, dice: random.Random) -> None:
    site.kill(site.plugin)


def killed_supervisor(site: Site, dice: random.Random) -> None:
    site.kill(site.supervisor)


def _last(dice: random.Random) -> None:
    time.sleep(dice.uniform(0.1, 1))


FAULTS: tuple[Disturbance, ...] = (refusals, hangs, faulty_gpu, api_outage, deleted_slices)
KILLS: tuple[Disturbance, ...] = (killed_plugin, killed_plugin, killed_supervisor)
