"""The flags that Docker and Podman share."""

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.hardware.masks import VISIBLE
from cwl_cuda.launch.command import Binding, Command

SHM_GIB_PER_GPU = 2  # NCCL and PyTorch fail in the default 64 MiB


def flags(command: Command, binding: Binding) -> list[str]:
    """Return all flags except the device flags. If a flag is repeated, the last one wins."""
    hidden = bool(binding.uuids) and binding.filtered and not binding.simulated
    env = binding.environment(hidden=hidden)
    if hidden:
        stale = any(arg.startswith(f"--env={VISIBLE}=") for arg in command.engine_argv)
        in_order = binding.ordinals == tuple(sorted(binding.ordinals))
        if in_order and not (stale or binding.by_index or binding.peers):
            del env[VISIBLE]
    elif not binding.uuids:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images say "all"
    found = [f"--env={name}={value}" for name, value in (env | binding.capabilities).items()]
    found += binding.icd_mount("--volume")
    if not binding.simulated:
        found += cpuset(binding.cpus or binding.fence)
        if binding.mems:
            found.append(f"--cpuset-mems={format_cpus(binding.mems)}")
    if not any(arg.startswith(("--shm-size", "--ipc")) for arg in command.engine_argv):
        usual = f"{SHM_GIB_PER_GPU * len(binding.own)}g" if binding.uuids else None
        if size := command.shm_size or usual:
            found.append(f"--shm-size={size}")
    return found


def cdi_devices(binding: Binding) -> list[str]:
    """Return the flags that ask for the GPUs through the Container Device Interface."""
    names = () if binding.simulated else binding.device_names or binding.uuids
    return [f"--device=nvidia.com/gpu={name}" for name in names]


def cpuset(cpus: frozenset[int]) -> list[str]:
    """Return the flag that pins a container, which inherits nothing from the client."""
    return [f"--cpuset-cpus={format_cpus(cpus)}"] if cpus else []
