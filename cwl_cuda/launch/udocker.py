"""udocker, which has no device flag: `udocker setup --nvidia` prepares a container for all GPUs."""

from cwl_cuda.launch.command import Binding, Command, Launch
from cwl_cuda.launch.native import bound


def launch(command: Command, binding: Binding) -> Launch:
    """Apply a grant to `udocker run`."""
    variables = [f"--env={name}={value}" for name, value in binding.environment().items()]
    return bound(binding, variables + binding.icd_mount("--volume", ""), {})
