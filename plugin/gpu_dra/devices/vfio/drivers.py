"""Moves a PCI function from one driver to another, by the sysfs ABI of the kernel's PCI bus."""

import dataclasses
import fnmatch
import re
from pathlib import Path

import msgspec

from gpu_cdi.roots import Root
from gpu_dra.devices import pci
from gpu_dra.devices.vfio.kernel import Kernel
from gpu_dra.errors import PluginError

GENERIC_MODULE = "vfio_pci"
_BUS = "sys/bus/pci"


class Binding(msgspec.Struct, frozen=True):
    driver: str | None = None
    override: str = ""
    """The only driver that the kernel may give it, if any."""


@dataclasses.dataclass(frozen=True)
class Drivers:
    """Any call can hang while another binds or unbinds the same function."""

    host_root: Path
    kernel: Kernel

    def binding(self, address: str) -> Binding:
        override = pci.read(self.host_root, address, "driver_override")
        return Binding(
            pci.driver(self.host_root, address), "" if override == "(null)" else override
        )

    def rebind(self, address: str, wanted: Binding) -> None:
        """From any state. A driver that is not loaded takes the function when it is."""
        now = self.binding(address)
        # First, so that no other driver can take it between the next two.
        if now.override != wanted.override:
            self._write(f"devices/{address}/driver_override", f"{wanted.override}\n")
        if now.driver != wanted.driver:
            if now.driver:
                self._write(f"drivers/{now.driver}/unbind", address)
            if wanted.driver and self._is_loaded(wanted.driver):
                self._write(f"drivers/{wanted.driver}/bind", address)

    def probe(self, address: str) -> None:
        """Have the kernel pick its driver."""
        self._write("drivers_probe", address)

    def vfio_driver(self, address: str, seconds: float) -> str:
        """The one that fits the function best, after loading it."""
        module = self._best_module(address)
        names = (module, module.replace("_", "-"))
        if not any(map(self._is_loaded, names)):
            try:
                self.kernel.load_module(module, seconds)
            except PluginError as error:
                raise PluginError(f"cannot load {module}: {error}; load it on the node") from error
        for name in filter(self._is_loaded, names):
            return name
        raise PluginError(f"the module {module} has registered no PCI driver; read dmesg")

    def _best_module(self, address: str) -> str:
        """Some GPUs, such as those beside a Grace CPU, need a variant."""
        root = Root(self.host_root, Path("/"))
        release = (self.host_root / "proc/sys/kernel/osrelease").read_text().strip()
        file = root.resolve(f"/lib/modules/{release}/modules.alias")
        listing = root.here(file).read_text(errors="replace") if file else ""
        alias = pci.read(self.host_root, address, "modalias")
        fitting = [
            (pattern.count("*"), module)
            for pattern, module in re.findall(r"(?m)^alias vfio_(pci:\S+) (\w+)$", listing)
            if fnmatch.fnmatchcase(alias, pattern)
        ]
        return min(fitting)[1] if fitting else GENERIC_MODULE

    def _is_loaded(self, driver: str) -> bool:
        return (self.host_root / _BUS / "drivers" / driver).is_dir()

    def _write(self, name: str, text: str) -> None:
        try:
            self.kernel.write(self.host_root / _BUS / name, text)
        except OSError as error:
            raise PluginError(
                f"the kernel refused {text.strip()!r} in /{_BUS}/{name}: {error.strerror}; "
                "read dmesg on the node"
            ) from error
