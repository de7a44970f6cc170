"""--steps-per-gpu auto: measuring each tool's steps as they end, and saying what follows."""

import logging
import time
from collections import defaultdict, deque
from dataclasses import replace

from cwl_cuda.backends.base import Outcome, Step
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
        self._clashed_at: dict[str, float] = {}  # by UUID
        self._once = Once()

    def learn(self, tool: str, outcome: Outcome, company: int, cause: str | None) -> None:
        """Take in a step that has ended, with the cause if it failed."""
        earlier = self._estimates.get(tool)
        measurement = self._measure(outcome, company, cause)
        if measurement is None:
            return
        steps = self._steps[tool]
        if earlier and earlier.kind == "shares" and not (measurement.peak_mib or cause):
            # It went well, though the driver tells no figure of its own. The last ones stand.
            last = next(step for step in reversed(steps) if step.peak_mib)
            measurement = replace(last, company=company, survived=measurement.survived)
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

    def _measure(self, outcome: Outcome, company: int, cause: str | None) -> Measurement | None:
        (gpu,) = outcome.gpus
        assert gpu.index is not None
        saw_clash = (outcome.started or 0) < self._clashed_at.get(gpu.uuid, 0)
        if cause == GPU_MEMORY and company > 1:
            # A hungry step that stays on the card would fail every newcomer in turn.
            self._scheduler.mark_full(gpu.index)
            # It may take down all that are there by now, which is still one clash.
            if saw_clash:
                return None
            self._clashed_at[gpu.uuid] = time.time()
            return Measurement(company=company, clashed=True)
        if cause:  # it ended early, so its figures say too little
            return None
        usage = outcome.usage or Usage()
        own = company == 1 or usage.memory_scope == usage.utilization_scope == "process"
        if usage.samples < MIN_SAMPLES or not own:
            return Measurement(company=company, survived=saw_clash)
        return Measurement(
            card_mib=gpu.memory_mib,
            peak_mib=usage.peak_memory_mib,
            load=usage.mean_utilization,
            company=company,
            survived=saw_clash,
        )


def _record(tool: str, found: Estimate) -> SharingRecord:
    return SharingRecord(tool=tool, steps_per_gpu=found.steps_per_gpu, reason=found.reason)
