"""Podman, through the Container Device Interface."""

from cwl_cuda.launch import oci
from cwl_cuda.launch.command import Binding, Command, Launch


def launch(command: Command, binding: Binding) -> Launch:
    """Apply a grant to `podman run`. --gpus is avoided, because its meaning varies by version."""
    return Launch(engine_flags=oci.cdi_devices(binding) + oci.flags(command, binding))
