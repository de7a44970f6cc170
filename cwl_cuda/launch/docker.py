"""Docker."""

from cwl_cuda.launch import oci
from cwl_cuda.launch.command import Command, Grant, Launch


def launch(command: Command, grant: Grant) -> Launch:
    """Apply a grant to `docker run`."""
    flags = oci.flags(command, grant)
    if grant.uuids and not grant.simulated:
        # The value is CSV. Without these quotes Docker silently keeps the first device alone.
        flags.insert(0, f'--gpus="device={",".join(grant.uuids)}"')
    return Launch(engine_flags=flags)
