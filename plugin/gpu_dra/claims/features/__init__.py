"""Each feature is one module, with its steps and a pure `needs`. None knows of another."""

from gpu_dra.claims.features import gpus, metadata, mig, mps, passthrough, time_slice
from gpu_dra.devices.compute_mode import SetComputeMode
from gpu_dra.devices.step import Site

NEEDS = (gpus.needs, mig.needs, time_slice.needs, mps.needs, passthrough.needs, metadata.needs)

# In the order in which they are applied.
Steps = (
    mig.EnableMig
    | mig.MakeInstance
    | SetComputeMode
    | time_slice.SetTimeSlice
    | mps.JoinMps
    | passthrough.BindVfio
    | metadata.WriteMetadata
)


def unjournaled(claim_uid: str, site: Site) -> tuple[Steps, ...]:
    """What a claim whose record is lost may have, beside the changes in its GPUs' journals."""
    return (metadata.WriteMetadata(claim_uid, site.metadata_root),)
