"""Docker."""

from cwl_cuda.launch import oci
from cwl_cuda.launch.command import Binding, Command, Launch


def launch(command: Command, binding: Binding) -> Launch:
    """Apply a grant to `docker run`."""
    return Launch(engine_flags=_devices(binding) + oci.flags(command, binding))


def _devices(binding: Binding) -> list[str]:
    names = ",".join(binding.device_names or binding.uuids)
    if binding.simulated or not binding.uuids:
        return []
    if binding.devices == "cdi":
        return oci.cdi_devices(binding)
    if binding.devices == "runtime":
        return ["--runtime=nvidia", f"--env=NVIDIA_VISIBLE_DEVICES={names}"]
    # The value is CSV. Without these quotes Docker silently keeps the first device alone.
    return [f'--gpus="device={names}"']
