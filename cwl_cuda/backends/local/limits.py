"""Naming what keeps this host's queued steps from starting, apart from busy GPUs."""

from collections.abc import Collection

from cwl_cuda.backends.step import Step
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.site import USER_CAP
from cwl_cuda.report.limits import CAP, CORES, RAM, Limit
from cwl_cuda.scheduling.scheduler import Scheduler


def find_limit(
    scheduler: Scheduler[Step], settings: Settings, idle: Collection[int]
) -> Limit | None:
    """Return the limit of the first waiting step that has one. `idle` are the free GPUs."""
    (cores, ram), (all_cores, all_ram) = scheduler.room, scheduler.budget
    for line in sorted(scheduler.lines):
        claim, tool = line.claim, line.first.item.tool or line.first.item.name
        if line.wanted:
            if sum(gpu in idle for gpu in line.candidates) < line.wanted:
                continue
            if line.capped:
                return Limit(CAP, tool, f"{USER_CAP} is {settings.max_gpus_per_user}")
            if line.aside and settings.max_gpus:
                return Limit(CAP, tool, f"--max-gpus is {settings.max_gpus}")
        elif claim.ram > ram:
            return Limit(RAM, tool, f"it needs {claim.ram} MiB, and {ram} of {all_ram} are free")
        elif claim.cores > cores and all_ram:  # a serial run has no budget
            return Limit(
                CORES, tool, f"it needs {claim.cores}, and {cores} of {all_cores} are free"
            )
    return None
