"""No container: variables, and an inherited affinity."""

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.launch.command import Command, Grant, Launch


def launch(command: Command, grant: Grant) -> Launch:
    """Apply a grant to a plain process."""
    return bound(grant, [], grant.environment())


def bound(grant: Grant, engine_flags: list[str], env: dict[str, str]) -> Launch:
    """Return the launch for a process that passes its bindings on to its children."""
    strict = grant.mems and not grant.simulated
    wrapper = ["numactl", f"--membind={format_cpus(grant.mems)}", "--"] if strict else []
    return Launch(engine_flags=engine_flags, wrapper=wrapper, env=env, affinity=grant.applied_cpus)
