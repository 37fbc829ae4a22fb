"""`nvidia-smi`, for the settings that NVML cannot change from here."""

import os

from gpu_cdi import files, libraries
from gpu_cdi.roots import Root
from gpu_dra import programs
from gpu_dra.errors import PluginError

# Without persistence mode, it takes seconds to wake the GPUs.
SECONDS = 20.0


def run(root: Root, seconds: float, *arguments: str) -> str:
    # Not LD_LIBRARY_PATH, which would also bring in the driver root's libc.
    environment = os.environ | {"LD_PRELOAD": str(root.here(libraries.find_nvml(root)))}
    return programs.run([programs.find(root, "nvidia-smi"), *arguments], environment, seconds)


def set_persistence(root: Root, address: str, *, on: bool) -> None:
    arguments = "-i", address, "-pm", str(int(on))
    try:
        found = files.find_program(root, "nvidia-smi")
        if found and root.resolve("/run/nvidia-persistenced/socket"):
            # It reaches that daemon only by the socket's usual path.
            programs.run(["chroot", root.path, found[1], *arguments], os.environ, SECONDS)
        else:
            run(root, SECONDS, *arguments)
    except PluginError as error:
        raise PluginError(
            f"cannot set the persistence mode of {address}: {error}; try nvidia-smi -pm on the node"
        ) from error
