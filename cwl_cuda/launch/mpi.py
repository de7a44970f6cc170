"""cwltool:MPIRequirement, where every rank must see the grant."""

from dataclasses import replace

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.launch.command import Launch


def for_each_rank(launch: Launch) -> Launch:
    """Repeat the grant behind mpirun, which binds ranks itself and may filter their variables."""
    wrapper = ["env", *(f"{name}={value}" for name, value in launch.env.items())]
    if launch.affinity:
        wrapper += ["taskset", "-c", format_cpus(launch.affinity)]
    return replace(launch, wrapper=[*wrapper, *launch.wrapper])
