"""Podman, through the Container Device Interface."""

from cwl_cuda.launch import oci
from cwl_cuda.launch.command import Command, Grant, Launch


def launch(command: Command, grant: Grant) -> Launch:
    """Apply a grant to `podman run`. Not with --gpus, which each version reads in its own way."""
    names = () if grant.simulated else grant.device_names or grant.uuids
    devices = [f"--device=nvidia.com/gpu={name}" for name in names]
    return Launch(engine_flags=devices + oci.flags(command, grant))
