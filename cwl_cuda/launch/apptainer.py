"""Apptainer and Singularity, which show a container every GPU or none."""

from cwl_cuda.launch.command import Command, Grant, Launch
from cwl_cuda.launch.native import bound


def launch(command: Command, grant: Grant) -> Launch:
    """Apply a grant to `singularity run`, whose --cleanenv drops variables without a prefix."""
    flags = ["--nv"] if grant.uuids and not grant.simulated else []
    if len(grant.uuids) > 1:
        flags.append("--bind=/dev/shm")  # --contain would give it 64 MiB
    env = {
        prefix + name: value
        for name, value in grant.environment().items()
        for prefix in ("APPTAINERENV_", "SINGULARITYENV_")
    }
    return bound(grant, flags, env)
