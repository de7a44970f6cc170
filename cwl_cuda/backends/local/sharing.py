"""--steps-per-gpu auto: estimates from finished steps how many of a tool's steps fit on a GPU."""

import logging
import time
from collections import defaultdict, deque
from dataclasses import replace

from cwl_cuda.backends.step import Outcome, Step
from cwl_cuda.base.causes import GPU_MEMORY
from cwl_cuda.base.log import Once, printable
from cwl_cuda.report.record import SharingRecord
from cwl_cuda.scheduling.estimates import REMEMBERED, Estimate, Measurement, estimate
from cwl_cuda.scheduling.scheduler import Scheduler
from cwl_cuda.usage.sampler import MIN_SAMPLES, Usage

SIMULATED = (
    "--steps-per-gpu auto can measure nothing on a simulated machine, so each step has its own GPU."
)


class AutoSharing:
    """One run's measurements, and the estimates that it gives the scheduler."""

    def __init__(self, scheduler: Scheduler[Step]) -> None:
        self._scheduler = scheduler
        self._steps: dict[str, deque[Measurement]] = defaultdict(lambda: deque(maxlen=REMEMBERED))
        self._estimates: dict[str, Estimate] = {}
        self._shared_oom_at: dict[str, float] = {}  # by UUID
        self._once = Once()

    def learn(self, tool: str, outcome: Outcome, peak_tenants: int, cause: str | None) -> None:
        """Update the tool's estimate from a finished step. `cause` is None for a success."""
        earlier = self._estimates.get(tool)
        measurement = self._measure(outcome, peak_tenants, cause)
        if measurement is None:
            return
        steps = self._steps[tool]
        if earlier and earlier.kind == "shares" and not (measurement.peak_mib or cause):
            # The step succeeded, but has no measurement of its own. Reuse the last one.
            last = next(step for step in reversed(steps) if step.peak_mib)
            measurement = replace(last, peak_tenants=peak_tenants, survived=measurement.survived)
        steps.append(measurement)
        self._estimates[tool] = found = estimate(list(steps))
        self._scheduler.set_estimate(tool, found.tenant)
        key = found.kind if found.kind == "unmeasured" else (tool, found.kind)
        self._once.say(printable(_record(tool, found).describe()), key, logging.INFO)

    def knows(self, tool: str | None) -> bool:
        """Tell whether there is an estimate for the tool."""
        return tool in self._estimates

    def decisions(self) -> list[SharingRecord]:
        """Return what was decided last for each tool."""
        return [_record(tool, found) for tool, found in self._estimates.items()]

    def _measure(
        self, outcome: Outcome, peak_tenants: int, cause: str | None
    ) -> Measurement | None:
        (gpu,) = outcome.gpus
        assert gpu.index is not None
        overlapped_oom = (outcome.started or 0) < self._shared_oom_at.get(gpu.uuid, 0)
        if cause == GPU_MEMORY and peak_tenants > 1:
            # A large step that is still on the GPU would make every new step fail too.
            self._scheduler.mark_full(gpu.index)
            # All the steps on the GPU may fail together. Count that as one failure.
            if overlapped_oom:
                return None
            self._shared_oom_at[gpu.uuid] = time.time()
            return Measurement(peak_tenants=peak_tenants, clashed=True)
        if cause:  # it ended early, so its measurements are unreliable
            return None
        usage = outcome.usage or Usage()
        own = peak_tenants == 1 or usage.memory_scope == usage.utilization_scope == "process"
        if usage.samples < MIN_SAMPLES or not own:
            return Measurement(peak_tenants=peak_tenants, survived=overlapped_oom)
        return Measurement(
            card_mib=gpu.memory_mib,
            peak_mib=usage.peak_memory_mib,
            load=usage.mean_utilization,
            peak_tenants=peak_tenants,
            survived=overlapped_oom,
        )


def _record(tool: str, found: Estimate) -> SharingRecord:
    return SharingRecord(tool=tool, steps_per_gpu=found.steps_per_gpu, reason=found.reason)
