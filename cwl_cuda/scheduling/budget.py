"""The cores and the RAM that --parallel shares out."""

import math
from dataclasses import dataclass

from cwl_cuda.base.log import plural
from cwl_cuda.request.model import Need


@dataclass(frozen=True)
class Budget:
    """The totals. A step that exceeds them but would work in a serial run is run alone."""

    cores: int
    ram: int
    source: str | None = None  # if set, `cores` is a hard limit, and this says why
    ram_limit: float = math.inf

    def share(self, need: Need) -> tuple[int, int]:
        """Return the cores and RAM reported to the step: its Max, as far as the budget allows."""
        cores = max(math.ceil(need.cores_min), min(math.ceil(need.cores_max), self.cores))
        return cores, max(need.ram_min, min(need.ram_max, self.ram))

    def refusal(self, need: Need) -> str | None:
        """Return the reason why the step can never run, or None."""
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
