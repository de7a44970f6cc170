"""Finds the one change that would have shortened a run the most.

The run is split into intervals in which no step was queued, started or ended. For each possible
change, we add up the part of each interval that it would have saved.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from cwl_cuda.base.log import duration
from cwl_cuda.report.advice import advise, sharing_room
from cwl_cuda.report.limits import CORES, REMEDIES
from cwl_cuda.report.record import Report, StepRecord

NO_CHANGE = "Neither sharing, --gpu-count fair nor more cores would have shortened this run much."
_MIN_FRACTION = 0.1  # a change must save this fraction of the run's time
_MIN_SECONDS = 1.0  # and at least this many seconds
_SERIAL = 0.3  # the assumed fraction of a tool's work that more GPUs do not speed up

_Change = tuple[str, str]  # its kind, and the tool that it is for


def all_advice(report: Report) -> list[str]:
    """Return the best change, what was decided about sharing, and the advice for each tool."""
    first = [best_change(report) or NO_CHANGE] if report.gpus else []
    return [*first, *(each.describe() for each in report.sharing), *advise(report)]


def best_change(report: Report) -> str | None:
    """Return the change in a sentence; None if none is worth making."""
    steps = [step for step in report.tries() if step.queued and step.started and step.ended]
    if not (steps and report.gpus):
        return None
    gains = _gains(report, steps)
    if not (gains or report.idle) and all(step.uuids for step in steps):
        return None
    saved: dict[_Change, float] = defaultdict(float)
    length = 0.0
    for seconds, waiting, running, held in _spans(steps):
        length += seconds
        idle = 1 - held / len(report.gpus)
        credit: dict[_Change, float] = {}
        for tool, uses_gpus in waiting:
            if not uses_gpus:
                credit[CORES, tool] = idle
            elif tool in gains and (tool, True) in running:
                credit[gains[tool][0], tool] = gains[tool][1]
        for tool, uses_gpus in running - waiting:
            if not uses_gpus and not any(gpus for _, gpus in waiting):
                credit["threads", tool] = idle / 2  # as if twice the cores halved its time
        for change, part in credit.items():
            saved[change] += seconds * part
    if report.idle and report.started and report.ended:  # reading may come before any step
        length = max(length, report.ended - report.started)
    for idle_time in (each for each in report.idle if each.reason in REMEDIES):
        saved[idle_time.reason, idle_time.tool] = idle_time.gpu_seconds / len(report.gpus)
    _drop_guesses(saved, report)
    (kind, tool), seconds = max(saved.items(), key=lambda pair: pair[1], default=(("", ""), 0))
    if seconds < max(_MIN_FRACTION * length, _MIN_SECONDS):
        return None
    saving = f"That might have saved {duration(min(seconds, length))} of {duration(length)}."
    return f"To shorten this run most, {_REMEDIES[kind].format(tool)}. {saving}"


def _drop_guesses(saved: dict[_Change, float], report: Report) -> None:
    """Do not advise more cores for idle time that the run has put down to another limit."""
    explained = sum(each.gpu_seconds for each in report.idle if each.reason != CORES)
    measured = {(each.reason, each.tool) for each in report.idle}
    for change in saved.keys() - measured:
        if change[0] in (CORES, "threads"):
            saved[change] -= explained / len(report.gpus)


_REMEDIES = REMEDIES | {
    "sharing": "share GPUs with --steps-per-gpu auto: the steps of {} queued for cards that had "
    "room",
    "fair": "use --gpu-count fair: the steps of {} queued while each took all the GPUs that it "
    "could",
    "threads": "give {} more cores, if it can use them (coresMin): GPUs were idle while it ran",
}


def _gains(report: Report, steps: list[StepRecord]) -> dict[str, tuple[str, float]]:
    """Return, for each GPU tool, the change that suits it and the part of its time it saves."""
    gains = {tool: ("sharing", 1 - 1 / room) for tool, room in sharing_room(report).items()}
    for step in steps:
        if least := step.gpu_count_min:
            before, after = (n * _SERIAL + 1 - _SERIAL for n in (len(step.uuids), least))
            tool = step.tool or step.step
            gains[tool] = "fair", max(1 - after / before, gains.get(tool, ("", 0))[1])
    return gains


def _spans(
    steps: list[StepRecord],
) -> Iterator[tuple[float, set[tuple[str, bool]], set[tuple[str, bool]], int]]:
    """Yield each span's length, the tools that wait and that run, and the number of GPUs held."""
    changes: dict[float, list[tuple[StepRecord, int, int]]] = defaultdict(list)
    for step in steps:
        changes[step.queued or 0].append((step, 1, 0))
        changes[step.started or 0].append((step, -1, 1))
        changes[step.ended or 0].append((step, 0, -1))
    waiting: Counter[tuple[str, bool]] = Counter()
    running: Counter[tuple[str, bool]] = Counter()
    holders: Counter[tuple[str | None, str]] = Counter()
    for moment, following in itertools.pairwise(sorted(changes)):
        for step, waits, runs in changes[moment]:
            key = step.tool or step.step, bool(step.uuids)
            waiting[key] += waits
            running[key] += runs
            for uuid in step.uuids:
                holders[step.host, uuid] += runs
        yield following - moment, set(+waiting), set(+running), len(+holders)
