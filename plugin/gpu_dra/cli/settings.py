"""What `gpu-dra run` was told."""

import dataclasses
import functools
from pathlib import Path

from gpu_cdi.roots import Root
from gpu_dra import DRIVER_NAME
from gpu_dra.boot import Boot
from gpu_dra.cli.machine import Machine
from gpu_dra.devices import hook
from gpu_dra.devices.shares import Shares
from gpu_dra.errors import PluginError


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults here are the flags' defaults."""

    node_name: str
    kubeconfig: Path | None = None
    cdi_root: Path = Path("/var/run/cdi")
    nvidia_driver_root: Path = Path("/")
    container_driver_root: Path | None = None
    host_root: Path = Path("/")
    nvidia_cdi_hook_path: Path | None = None
    nvidia_cdi_hook_source: Path | None = None
    kubelet_registrar_directory_path: Path = Path("/var/lib/kubelet/plugins_registry")
    kubelet_plugins_directory_path: Path = Path("/var/lib/kubelet/plugins")
    pod_uid: str | None = None
    exclude_gpus: frozenset[str] = frozenset()
    additional_xids_to_ignore: frozenset[int] = frozenset()
    evict_on_fault: bool = False
    feature_gates: frozenset[str] = frozenset()
    consumable_shares: Shares | None = None
    namespace: str = "default"
    inherit_dynamic_mig: bool = False
    healthcheck_port: int = -1
    http_endpoint: tuple[str, int] | None = None
    metrics_path: str = "/metrics"
    mock: Path | None = None
    logging_format: str = "text"
    verbosity: int = 0

    @property
    def plugin_folder(self) -> Path:
        return self.kubelet_plugins_directory_path / DRIVER_NAME

    @property
    def mps_folder(self) -> Path:
        return self.plugin_folder / "mps"

    @property
    def kubelet_roots(self) -> tuple[Path, ...]:
        """Where the kubelet's folder may be seen. Device plugins always use its default place."""
        own = self.kubelet_plugins_directory_path.parent
        default = () if self.mock else (Settings.kubelet_plugins_directory_path.parent,)
        return tuple(dict.fromkeys((own, *map(self.on_host, (own, *default)))))

    @functools.cached_property
    def hook_path(self) -> Path | None:
        """On the host."""
        source = self.nvidia_cdi_hook_source
        has_own = source and source.is_file() and hook.can_run_from(self.plugin_folder)
        return self.nvidia_cdi_hook_path or (self.plugin_folder / hook.NAME if has_own else None)

    def stored_boot(self) -> Boot:
        """For commands that work on a plugin's state. A mock node's is found without --mock."""
        boot = Boot.current(self.plugin_folder, self.machine.roots.host)
        if boot.folder.is_dir():
            return boot
        folders = [] if self.mock else boot.earlier()
        if len(folders) == 1 and Boot(folders[0]).machines() - {"host"}:
            return Boot(folders[0])
        raise PluginError(
            f"no plugin has run on {self.plugin_folder} since this boot; "
            "pass the plugin's --kubelet-plugins-directory-path"
        )

    def on_host(self, path: Path | str) -> Path:
        """Where this process sees a path of the real host, also with --mock."""
        root = Root(self.host_root, Path("/"))
        return root.here(root.resolve(str(path)) or str(path))

    @functools.cached_property
    def machine(self) -> Machine:
        if self.mock:
            return Machine.mock(self.mock)
        on_host = self.nvidia_driver_root
        return Machine(
            str(self.container_driver_root or on_host), str(on_host), str(self.host_root)
        )
