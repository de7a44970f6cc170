"""cwltool:MPIRequirement, where every rank must see the grant."""

from dataclasses import replace

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.launch.command import Launch


def for_each_rank(launch: Launch) -> Launch:
    """Apply the grant again in each rank, because mpirun rebinds CPUs and may drop variables."""
    wrapper = ["env", *(f"{name}={value}" for name, value in launch.env.items())]
    if launch.affinity:
        wrapper += ["taskset", "-c", format_cpus(launch.affinity)]
    return replace(launch, wrapper=[*wrapper, *launch.wrapper])
