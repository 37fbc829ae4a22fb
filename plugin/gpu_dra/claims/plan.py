"""Works out what a claim needs. Nothing here touches the node."""

from gpu_dra import DRIVER_NAME
from gpu_dra.claims.claim import Allocation, ClaimRef, Result
from gpu_dra.claims.record import FORMAT_VERSION, Grant, Record
from gpu_dra.devices import claim_spec
from gpu_dra.devices.snapshot import Snapshot
from gpu_dra.errors import PluginError


def own_results(allocation: Allocation, node_name: str) -> list[Result]:
    ours = [result for result in allocation.results if result.driver == DRIVER_NAME]
    here = [result for result in ours if result.pool == node_name]
    if not here:
        elsewhere = "".join(f" ({r.device} is in pool {r.pool})" for r in ours[:1])
        raise PluginError(
            f"it has no {DRIVER_NAME} device on node {node_name}{elsewhere}; "
            "let the scheduler place the pod, and check the plugin's NODE_NAME"
        )
    return here


def plan(claim: ClaimRef, allocation: Allocation, node_name: str, snapshot: Snapshot) -> Record:
    _refuse_configs(allocation)
    results = own_results(allocation, node_name)
    gpus = {result.device: snapshot.gpu(result.device) for result in results}
    grants = tuple(
        Grant(
            # The kubelet matches a container's request against this, and strips nothing.
            request=result.request.partition("/")[0],
            device=result.device,
            gpu_uuid=gpus[result.device].uuid,
            admin_access=bool(result.admin_access),
            cdi_ids=claim_spec.cdi_ids(claim.uid, result.device),
        )
        for result in results
    )
    in_spec = tuple(claim_spec.SpecGpu(g.name, g.minor, g.pci_address) for g in gpus.values())
    return Record(FORMAT_VERSION, claim, grants, (claim_spec.WriteSpec(claim.uid, in_spec),))


def check_unchanged(prepared: Record, planned: Record) -> None:
    """A running pod may use what was prepared, and the kubelet keeps the first answer's IDs."""
    if prepared.grants != planned.grants:
        raise PluginError(
            f"it was prepared with {_devices(prepared)} but now means {_devices(planned)}; "
            "delete the pods that use it, so that it is released and prepared anew"
        )


def _devices(record: Record) -> str:
    return ", ".join(f"{grant.device} ({grant.gpu_uuid})" for grant in record.grants)


def _refuse_configs(allocation: Allocation) -> None:
    """A pod must not run without the limits that it asked for."""
    for config in allocation.config:
        if config.opaque and config.opaque.driver == DRIVER_NAME:
            parameters = config.opaque.parameters
            fields = parameters.keys() if isinstance(parameters, dict) else {"parameters"}
            if settings := sorted(fields - {"apiVersion", "kind"}):
                raise PluginError(
                    f"its {DRIVER_NAME} config sets {', '.join(settings)}, and this version hands "
                    "out plain whole GPUs only; remove the config from the claim or its class"
                )
