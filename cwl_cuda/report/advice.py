"""Advice based on a run's measurements. A tool that was not measured gets none."""

import math
from collections import defaultdict
from typing import NamedTuple

from cwl_cuda.base.causes import GPU_MEMORY
from cwl_cuda.base.log import duration, plural
from cwl_cuda.report.record import Report, StepRecord
from cwl_cuda.usage.sampler import MIN_SAMPLES
from cwl_cuda.usage.undeclared import other_gpu_warning

_LIGHT_PERCENT = 40
_HEADROOM = 1.25
_STEP_MIB = 256


class _Fit(NamedTuple):
    peak_mib: int
    load: float
    vram_mib: int  # the suggested vramMin
    card_mib: int


def advise(report: Report) -> list[str]:
    """Return a sentence for each tool that did not use its GPU or could share one."""
    decided = {each.tool for each in report.sharing}
    found = (
        _unused(name, steps) or (name not in decided and _shareable(name, steps, report))
        for name, steps in _measured(report).items()
    )
    on_other_gpus = dict.fromkeys(
        step.tool or step.step for step in report.tries() if step.other_uuids
    )
    return [*map(other_gpu_warning, on_other_gpus), *(line for line in found if line)]


def sharing_room(report: Report) -> dict[str, int]:
    """Return how many steps would fit on a GPU, for each tool that could have shared."""
    fits = {name: _fit(steps, report) for name, steps in _measured(report).items()}
    return {
        name: min(fit.card_mib // fit.vram_mib, int(100 // max(fit.load, 1)))
        for name, fit in fits.items()
        if fit and not any(each.tool == name for each in report.sharing)
    }


def _measured(report: Report) -> dict[str, list[StepRecord]]:
    tools: dict[str, list[StepRecord]] = defaultdict(list)
    for step in report.tries():
        # Failed and stopped steps count too, since they may be the ones that use the most memory.
        measured = step.usage and (step.usage.samples >= MIN_SAMPLES or step.status == "success")
        if step.uuids and not step.other_uuids and (measured or step.cause == GPU_MEMORY):
            tools[step.tool or step.step].append(step)
    return tools


def never_used_gpu(step: StepRecord) -> bool:
    """Return True if the step was sampled enough times and never used any GPU memory."""
    usage = None if step.other_uuids else step.usage
    return bool(usage and usage.samples >= MIN_SAMPLES and usage.peak_memory_mib == 0)


def _unused(name: str, steps: list[StepRecord]) -> str | None:
    idle = [step for step in steps if step.status == "success" and never_used_gpu(step)]
    if not idle:
        return None
    who = idle[0].step if len(idle) == 1 else f"{name} ({len(idle)} of {len(steps)} steps)"
    return (
        f"{who} never used its GPU, and held it for {duration(sum(s.held_seconds for s in idle))}. "
        "Drop its CUDARequirement, or check that the tool is built for CUDA."
    )


def _fit(steps: list[StepRecord], report: Report) -> _Fit | None:
    """Return a tool's figures, if two of its steps would fit on a GPU."""
    memory = {gpu.uuid: gpu.memory_mib for gpu in report.gpus}
    if any(step.cause == GPU_MEMORY for step in steps) or all(s.status != "success" for s in steps):
        return None
    usages = [
        step.usage for step in steps if step.usage and len(step.uuids) == 1 and not step.shared
    ]
    peaks = [u.peak_memory_mib for u in usages if u.peak_memory_mib and u.samples >= MIN_SAMPLES]
    loads = [u.mean_utilization for u in usages if u.mean_utilization is not None]
    card = min(memory.get(step.uuids[0]) or 0 for step in steps)
    if not len(steps) == len(peaks) == len(loads) or max(loads) > _LIGHT_PERCENT:
        return None
    vram = math.ceil(max(peaks) * _HEADROOM / _STEP_MIB) * _STEP_MIB
    return _Fit(max(peaks), max(loads), vram, card) if card >= 2 * vram else None


def _shareable(name: str, steps: list[StepRecord], report: Report) -> str | None:
    if (fit := _fit(steps, report)) is None:
        return None
    return (
        f"{name} ({plural(len(steps), 'step')}) could share a GPU: it peaked at {fit.peak_mib} of "
        f"{fit.card_mib} MiB and {fit.load:.0f}% utilisation. Add the hint "
        f"gpu:Placement: {{share: true, vramMin: {fit.vram_mib}}}."
    )
