"""Deciding whether a failed attempt is retried, and whether its GPUs are to blame."""

from collections.abc import Collection, Iterable, Sequence

from cwl_cuda.backends.base import Backend, Outcome
from cwl_cuda.base.causes import GPU_FAULT, GPU_MEMORY, OTHER
from cwl_cuda.base.log import logger, plural
from cwl_cuda.recovery.diagnosis import MemoryRetry
from cwl_cuda.recovery.health import GpuHealth
from cwl_cuda.recovery.policy import DEFAULT_RETRIES, Failure, Plan, Rules, plan_next
from cwl_cuda.report.failures import label_of
from cwl_cuda.report.record import GpuRecord
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl.documents.memory_retry import memory_retry_of
from cwl_cuda.runner.tasks.task import Attempt, Task

Decisions = list[tuple[Task, Plan]]


class Retries:
    """Decides what follows each failed attempt of a run. Only the main thread uses it.

    Under --on-error continue, a failure of no known cause stays undecided until it is clear
    whether its GPU fails the next steps too. So one attempt's end may decide several tasks.
    """

    def __init__(self, backend: Backend, keep_going: bool) -> None:
        self._backend = backend
        self._keep_going = keep_going
        self._health: GpuHealth[GpuRecord, Task] = GpuHealth()
        self._undecided: dict[Task, Plan] = {}

    def rules(self, task: Task) -> Rules:
        """Return how often, and for what, the task may be repeated."""
        settings, hint = self._backend.settings, memory_retry_of(task.tool)
        retries = task.tool.changes.get("retries", settings.retries)
        asked = retries is not None or settings.retry_on or hint
        if any(attempt.in_place for attempt in task.attempts):
            return Rules(retries=0, why_none="It updates its inputs in place, so it runs once.")
        if retries is None and (reason := _why_final(task)):
            return Rules(retries=0, why_none=f"{reason} It is repeated only with --retries.")
        if not (asked or task.step.need.gpu or self._backend.repeats_cpu_steps):
            return Rules(
                retries=0, why_none="With --retries, steps without a GPU are repeated too."
            )
        return Rules(
            retries=DEFAULT_RETRIES if retries is None else retries,
            any_cause=settings.retry_on == "any",
            ram_multiplier=(hint or MemoryRetry()).multiplier,
        )

    def is_repeatable(self, task: Task) -> bool:
        """Tell whether the tool can always be retried. Only such tools share a GPU by estimate."""
        tool = task.tool
        given = tool.changes.get("retries", self._backend.settings.retries) is not None
        harmless = tool.allows_reuse and not tool.tool.get("permanentFailCodes")
        return (given or harmless) and not tool.may_update_in_place

    def after_success(self, attempt: Attempt) -> Decisions:
        """Return the decisions for postponed failures, now that their GPU has run a step well."""
        if self._health.calm:
            return []
        gpus = attempt.outcome.gpus if attempt.outcome else ()
        self._testify(attempt.task, gpus, True)
        return self._decide(self._health.end_streaks(gpus))

    def after_failure(self, attempt: Attempt) -> Decisions:
        """Return the decision for this task, unless it is postponed, and for any that were."""
        task, cause = attempt.task, _cause(attempt)
        gpus = attempt.outcome.gpus if attempt.outcome else ()
        if cause == GPU_MEMORY and attempt.step.shares_on_estimate and self.rules(task).retries:
            attempt.excused = bool(attempt.outcome and attempt.outcome.shared)
        if cause not in (GPU_FAULT, OTHER) or not gpus:
            return [*self._decide(self._health.end_streaks(gpus)), (task, self._plan(task))]
        self._testify(task, gpus, False)
        if _tries(task) >= self.rules(task).max_tries:
            return [(task, self._plan(task))]
        suspects = blamed(attempt) if cause == GPU_FAULT else self._health.note_failure(task, gpus)
        if accused := self._avoidable(attempt, suspects):
            return self._put_on_trial(accused, task, self._health.end_streaks(suspects))
        plan = self._plan(task)
        if self._keep_going and not (plan.need or suspects) and self._avoidable(attempt, gpus):
            self._undecided[task] = plan
            return []
        return [*self._decide(self._health.end_streaks(suspects)), (task, plan)]

    def decide_all(self) -> Decisions:
        """Return the decisions for all postponed failures. No more steps will test their GPUs."""
        decisions, self._undecided = list(self._undecided.items()), {}
        return decisions

    def forget(self, task: Task) -> None:
        """Stop waiting for this task to show whether a GPU is sick. The task has ended."""
        self._undecided.pop(task, None)
        if not self._health.calm:
            self._testify(task, (), None)

    def _decide(self, tasks: Iterable[Task]) -> Decisions:
        due = [t for t in tasks if t in self._undecided and not self._health.is_counted(t)]
        return [(task, self._undecided.pop(task)) for task in due]

    def _avoidable(self, attempt: Attempt, gpus: Iterable[GpuRecord]) -> list[GpuRecord]:
        """Return as many of these GPUs as the step could do without, besides those held back."""
        shunned = self._health.held_back | attempt.step.avoid_gpus
        found: list[GpuRecord] = []
        for gpu in gpus:
            if self._backend.can_avoid(attempt.step, {*shunned, *found, gpu}):
                found.append(gpu)
        return found

    def _put_on_trial(self, gpus: list[GpuRecord], last: Task, counted: list[Task]) -> Decisions:
        witnesses = [task for task in dict.fromkeys([*counted, last]) if task.attempts]
        for gpu in (gpu for gpu in gpus if gpu not in self._health.held_back):
            logger.info(
                "%s is held back, while the %s that failed on it can be tried on another.",
                self._label(gpu),
                plural(len(witnesses), "step"),
            )
        self._health.open_trials(gpus, witnesses)
        self._backend.hold_back(self._health.held_back)
        for task in witnesses:
            next(each for each in reversed(task.attempts) if each.evidence).excused = True
        moving = [task for task in witnesses if self._undecided.pop(task, None) or task is last]
        return [(task, self._plan(task)) for task in moving]

    def _testify(self, task: Task, gpus: Collection[GpuRecord], succeeded: bool | None) -> None:
        for gpu, sick in self._health.testify(task, gpus, succeeded):
            self._backend.hold_back(self._health.held_back)
            pool = self._backend.gpus()
            if not sick:
                logger.info("%s is back in use.", self._label(gpu))
            elif gpu in pool or not pool:  # else it was lost, and that is logged already
                logger.warning(
                    "%s is sick, and stays out for the rest of this run: steps that failed on it "
                    "succeeded on another. Check it with `nvidia-smi -q`.",
                    self._label(gpu),
                )

    def _label(self, gpu: GpuRecord) -> str:
        return label_of(gpu) + (f" on {gpu.host}" if self._backend.remote else "")

    def _plan(self, task: Task) -> Plan:
        attempt = task.attempts[-1]
        step, outcome, cause = attempt.step, attempt.outcome or Outcome(), _cause(attempt)
        sizes = self._backend.gpu_memory(step, outcome) if cause == GPU_MEMORY else (None, None)
        failure = Failure(
            cause=cause,
            need=step.need,
            ram_mib=outcome.ram_mib or step.fit.ram,
            shared=outcome.shared,
            gpu_mib=sizes[0],
            largest_mib=sizes[1],
            excused=attempt.excused,
            retries_used=sum(not earlier.excused for earlier in task.attempts[:-1]),
            tries=_tries(task),
        )

        def fits(need: Need) -> bool:
            fit = self._backend.assess(need)  # a hint that was not met before need not be now
            return not fit.refused and (not fit.problem or (need.gpu == step.need.gpu))

        return plan_next(failure, self.rules(task), fits)


def blamed(attempt: Attempt) -> Sequence[GpuRecord]:
    """Return the GPUs that a failure may be due to."""
    outcome = attempt.outcome or Outcome()
    if _cause(attempt) not in (GPU_FAULT, OTHER):
        return ()
    return [gpu for gpu in outcome.gpus if gpu.uuid in outcome.faulty or not outcome.faulty]


def _why_final(task: Task) -> str | None:
    """Return the reason if the tool's document forbids a retry of the last attempt, else None."""
    if not task.tool.allows_reuse:
        return "Its WorkReuse says that it has side effects."
    if task.attempts[-1].exit_code in task.tool.tool.get("permanentFailCodes", ()):
        return "Its exit code is one of its permanentFailCodes."
    return None


def _cause(attempt: Attempt) -> str:
    return attempt.cause or OTHER


def _tries(task: Task) -> int:
    return sum(_cause(attempt) in (GPU_FAULT, OTHER) for attempt in task.attempts)
