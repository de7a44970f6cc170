"""Apptainer and Singularity. Without --nvccli, a container sees either every GPU or none."""

from cwl_cuda.launch.command import APPTAINER_PREFIXES, Binding, Command, Launch
from cwl_cuda.launch.native import bound


def launch(command: Command, binding: Binding) -> Launch:
    """Apply a grant to `singularity run`, whose --cleanenv drops variables without a prefix."""
    flags = ["--nv"] if binding.uuids and not binding.simulated else []
    hidden = "--nvccli" in command.engine_argv
    env = {
        prefix + name: value
        for name, value in binding.environment(hidden=hidden).items()
        for prefix in APPTAINER_PREFIXES
    }
    if not binding.simulated:  # for --nvccli, which Apptainer's own configuration may turn on
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(binding.uuids) or "void"
    return bound(binding, flags + binding.icd_mount("--bind"), env | binding.capabilities)
