"""The cores and the RAM that --parallel shares out."""

import math
from dataclasses import dataclass

import psutil

from cwl_cuda.base.log import plural
from cwl_cuda.base.values import MIB
from cwl_cuda.hardware.machine import Machine
from cwl_cuda.hardware.sysfs import allowed_cpus
from cwl_cuda.request.model import Need


@dataclass(frozen=True)
class Budget:
    """A step that needs more than the budget, yet would run in a serial run, runs alone."""

    cores: int
    ram: int
    source: str | None = None  # what makes the cores a hard limit
    ram_limit: float = math.inf

    @classmethod
    def of(cls, simulated: Machine | None, max_cores: int, steps_per_gpu: int) -> "Budget":
        """Return the budget of this host, or of a simulated machine."""
        memory = psutil.virtual_memory()
        # No description gives a machine's RAM, and its steps really run here.
        ram, limit = memory.available // MIB, math.inf if simulated else memory.total // MIB
        if max_cores > 0:
            return cls(max_cores, ram, "--parallel-max allows", limit)
        if simulated and simulated.cpus:
            return cls(len(simulated.cpus), ram, "the simulated machine has", limit)
        slots = len(simulated.pool) * steps_per_gpu if simulated else 0
        return cls(max(len(allowed_cpus()), slots), ram, None, limit)

    def share(self, need: Need) -> tuple[int, int]:
        """Return the cores and the RAM that the step is told it has: its Max, if there is room."""
        cores = max(math.ceil(need.cores_min), min(math.ceil(need.cores_max), self.cores))
        return cores, max(need.ram_min, min(need.ram_max, self.ram))

    def refusal(self, need: Need) -> str | None:
        """Say why the step can never run."""
        if self.source and need.cores_min > self.cores:
            return (
                f"it needs {plural(math.ceil(need.cores_min), 'core')}, and {self.source} "
                f"{self.cores}. Lower coresMin, or raise --parallel-max."
            )
        if need.ram_min > self.ram_limit:
            return (
                f"it needs {need.ram_min} MiB of RAM, and this host has {self.ram_limit}. "
                "Lower ramMin, or run it on a larger machine."
            )
        return None
