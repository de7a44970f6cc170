"""Steps without a container, which are bound through variables and CPU affinity."""

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.launch.command import Binding, Command, Launch


def launch(command: Command, binding: Binding) -> Launch:
    """Apply a grant to a plain process."""
    return bound(binding, [], binding.environment())


def bound(binding: Binding, engine_flags: list[str], env: dict[str, str]) -> Launch:
    """Return the launch for a process that passes its bindings on to its children."""
    strict = binding.mems and not binding.simulated
    wrapper = ["numactl", f"--membind={format_cpus(binding.mems)}", "--"] if strict else []
    return Launch(
        engine_flags=engine_flags, wrapper=wrapper, env=env, affinity=binding.applied_cpus
    )
