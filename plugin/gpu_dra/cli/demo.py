"""`gpu-dra demo`: the real plugin, in a process of its own, between stand-ins."""

import json
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gpu_dra.claims.claim import ClaimRef
from gpu_dra.errors import PluginError
from gpu_dra.mock import MockNode
from gpu_dra.mock.api_server import ApiServer
from gpu_dra.mock.kubelet import Kubelet
from gpu_dra.mock.plugin import Plugin, wait_for

_console = Console(markup=False, highlight=False, soft_wrap=True)


def run() -> None:
    # Not under $TMPDIR, which can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="gpu-dra-", dir="/tmp") as name:
        folder = Path(name)
        node = MockNode.create(folder / "node", {"h100": 3, "t4": 1})
        with (
            ApiServer(folder, "demo-node") as api,
            Plugin(folder, api.kubeconfig, api.node_name, "--mock", str(node.folder)) as plugin,
            plugin.register() as kubelet,
        ):
            _show_discovery(api, plugin)
            training = _show_prepare(api, plugin, kubelet)
            others = _show_errors(api, node, kubelet)
            _show_removal(plugin, kubelet, training, *others)


def _show_discovery(api: ApiServer, plugin: Plugin) -> None:
    [published] = wait_for(api.slices, "the ResourceSlice")
    _stage("1. Discovery: the plugin starts on a mock node and reads its GPUs through NVML")
    for line in plugin.log().splitlines():
        _console.print(line.partition(" ")[2].replace(f"{plugin.folder}/", ""))

    _stage(f"2. It publishes the ResourceSlice {published['metadata']['name']}")
    table = Table("device", "productName", "memory", "architecture", "pciBusID", box=box.SIMPLE)
    for device in published["spec"]["devices"]:
        text = {name: value.get("string") for name, value in device["attributes"].items()}
        memory, address = device["capacity"]["memory"], text["resource.kubernetes.io/pciBusID"]
        table.add_row(
            device["name"], text["productName"], memory["value"], text["architecture"], address
        )
    _console.print(table)


def _show_prepare(api: ApiServer, plugin: Plugin, kubelet: Kubelet) -> ClaimRef:
    _stage("3. The scheduler gives gpu-1 to a claim, and the kubelet asks to prepare it")
    claim = api.allocate("training", "gpu-1")
    _expect(_prepare(kubelet, claim) == [True], "the prepare failed")

    _stage("4. The runtime reads the claim's CDI spec, and the driver's, which all claims share")
    [file] = plugin.files_of(claim, plugin.cdi_root)
    _console.print(file.name)
    _console.print_json(file.read_text())
    [shared] = set(plugin.cdi_root.iterdir()) - {file}
    edits = json.loads(shared.read_text())["containerEdits"]
    nodes = ", ".join(node["path"] for node in edits["deviceNodes"])
    _console.print(f"{shared.name}: {len(edits['mounts'])} mounts, {nodes}")
    return claim


def _show_errors(api: ApiServer, node: MockNode, kubelet: Kubelet) -> list[ClaimRef]:
    _stage("5. One call, three claims: a GPU that is taken, one that fell off the bus, a good one")
    node.lose(next(gpu["uuid"] for gpu in node.show()["gpus"] if gpu["minor"] == 2))
    wanted = {"double-booked": "gpu-1", "unlucky": "gpu-2", "inference": "gpu-3"}
    claims = [api.allocate(name, device) for name, device in wanted.items()]
    _expect(_prepare(kubelet, *claims) == [False, False, True], "other claims failed than should")
    return claims


def _show_removal(plugin: Plugin, kubelet: Kubelet, *claims: ClaimRef) -> None:
    _stage("6. The pods end, and unprepare removes each claim's spec and record")
    before = [file for claim in claims for file in plugin.files_of(claim)]
    errors = [result.error for result in kubelet.unprepare(*claims).values() if result.error]
    for file in before:
        _console.print(
            f"{'LEFT' if file.exists() else 'removed'} {file.relative_to(plugin.folder)}"
        )
    _expect(not errors and not any(map(plugin.files_of, claims)), f"something is left: {errors}")
    _console.print("Nothing of the claims is left.", style="green")


def _prepare(kubelet: Kubelet, *claims: ClaimRef) -> list[bool]:
    results = kubelet.prepare(*claims)
    for claim in claims:
        if error := results[claim.uid].error:
            _console.print(f"error: {error}", style="red")
        for device in results[claim.uid].devices:
            ids = " ".join(device.cdi_device_ids)
            _console.print(f"prepared {claim} with {device.device_name}: {ids}", style="green")
    return [not results[claim.uid].error for claim in claims]


def _stage(title: str) -> None:
    _console.print(f"\n{title}", style="bold")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise PluginError(f"the demo went wrong: {otherwise}")
