"""What one physical GPU tells."""

import contextlib
import ctypes
import uuid
from collections.abc import Callable
from typing import Any

import pynvml

from gpu_dra.nvml.calls import UNSUPPORTED, NvmlError, call, optional
from gpu_dra.nvml.mig import MigHandle, instance_id

# Spelled as NVIDIA's Go plugin publishes them, because selectors compare these strings.
_BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
_COMPUTE_MODES = ("default", "exclusiveThread", "prohibited", "exclusiveProcess")


class Handle:
    """One physical GPU. A method returns None where the GPU or the driver lacks the feature."""

    def __init__(self, index: int) -> None:
        self._handle = call(pynvml.nvmlDeviceGetHandleByIndex, index)
        self.mig = MigHandle(self._handle)

    def uuid(self) -> str:
        return str(call(pynvml.nvmlDeviceGetUUID, self._handle))

    def product_name(self) -> str:
        return str(call(pynvml.nvmlDeviceGetName, self._handle))

    def minor(self) -> int:
        return int(call(pynvml.nvmlDeviceGetMinorNumber, self._handle))

    def pci_bus_id(self) -> str:
        return str(call(pynvml.nvmlDeviceGetPciInfo, self._handle).busId)

    def brand(self) -> str:
        return _BRANDS.get(optional(pynvml.nvmlDeviceGetBrand, self._handle), "Unknown")

    def architecture(self) -> str:
        code = optional(pynvml.nvmlDeviceGetArchitecture, self._handle)
        return _ARCHITECTURES.get(code, "Unknown")

    def compute_capability(self) -> tuple[int, int]:
        major, minor = call(pynvml.nvmlDeviceGetCudaComputeCapability, self._handle)
        return major, minor

    def addressing_mode(self) -> str | None:
        return _ADDRESSING_MODES.get(optional(pynvml.nvmlDeviceGetAddressingMode, self._handle))

    def memory_bytes(self) -> int | None:
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return None if memory is None else int(memory.total)

    def has_nvlink_to(self, other: "Handle") -> bool:
        kind = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        status = _vital(pynvml.nvmlDeviceGetP2PStatus, self._handle, other._handle, kind)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    def clique(self) -> str | None:
        """Of a fabric across nodes. A board with its own switches reports a UUID of zeros."""
        for read, info in (
            (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()),
            (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
        ):
            # A GPU works without a fabric, so no error here is its fault.
            with contextlib.suppress(NvmlError):
                call(read, self._handle, ctypes.byref(info))
                is_up = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status
                cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
                return f"{cluster}.{info.cliqueId}" if is_up and cluster.int else None
        return None

    def is_persistent(self) -> bool:
        return bool(_vital(pynvml.nvmlDeviceGetPersistenceMode, self._handle))

    def compute_mode(self) -> str:
        return _COMPUTE_MODES[call(pynvml.nvmlDeviceGetComputeMode, self._handle)]

    def set_compute_mode(self, mode: str) -> None:
        call(pynvml.nvmlDeviceSetComputeMode, self._handle, _COMPUTE_MODES.index(mode))

    def recovery_action(self) -> int | None:
        field = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        values = _vital(pynvml.nvmlDeviceGetFieldValues, self._handle, [field])
        # A field that failed looks like zero, which would mean that all is well.
        if values is None or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return int(values[0].value.uiVal)

    def uncorrected_ecc(self) -> int | None:
        """Since the last reset. The count over the GPU's life is no fault by itself."""
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        count: int | None = _vital(pynvml.nvmlDeviceGetTotalEccErrors, self._handle, *kind)
        return count

    def remap_failed(self) -> bool | None:
        rows = _vital(pynvml.nvmlDeviceGetRemappedRows, self._handle)
        return None if rows is None else bool(rows[3])

    def energy_since_reset(self) -> int | None:
        """None without persistence mode, where the count also restarts when the GPU is idle."""
        if not self.is_persistent():
            return None
        energy: int | None = _vital(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return energy

    def busy_instances(self) -> set[int | None]:
        """The ids of the GPU instances in which processes run, and None for any outside them."""
        return {
            instance_id(process.gpuInstanceId)
            for function in (
                pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
                pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
            )
            for process in call(function, self._handle)
        }


def _vital(function: Callable[..., Any], *arguments: object) -> Any:
    """A GPU that may not or cannot tell about its health is not sick for that."""
    absent = UNSUPPORTED | {"NO_PERMISSION", "INVALID_ARGUMENT"}
    return optional(function, *arguments, absent=absent)
