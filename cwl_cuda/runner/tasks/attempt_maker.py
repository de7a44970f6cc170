"""Making a task's attempts: what each one asks the back end for, and its place in the queue."""

import time

from cwl_cuda.backends.step import Outcome, Step
from cwl_cuda.base.causes import CLUSTER
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import Once, logger
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl.overrides import count_warning, with_count_of_input
from cwl_cuda.runner.cwl.sightings import Sightings
from cwl_cuda.runner.results.lookup import Lookup
from cwl_cuda.runner.tasks.images import Images
from cwl_cuda.runner.tasks.retries import Retries
from cwl_cuda.runner.tasks.run import Run
from cwl_cuda.runner.tasks.task import Attempt, Task
from cwl_cuda.scheduling.order import rank_of


class AttemptMaker:
    """Adds attempts to tasks. Only the main thread uses it."""

    def __init__(self, run: Run, images: Images, retries: Retries) -> None:
        self._run, self._backend = run, run.backend
        self._images = images
        self._retries = retries
        self._sightings = Sightings()
        self._once = Once()

    def add_first(self, task: Task) -> None:
        """Work out what a task needs, and make its first attempt."""
        call, cache = task.call, self._run.cache
        need = self._run.needs.with_inputs(call.tool, call.job_order, call.context)
        need = with_count_of_input(call.tool, need, call.job_order)
        need = self._sightings.with_lease(call.tool, need, self._backend)
        step = self._add(task, need, task.queued)
        if step.fit.problem and not step.fit.refused:
            where = need.gpu.where if need.gpu else ""
            self._once.say(f"{where}: {task.name} {step.fit.fallback()}", (where, step.fit.problem))
        if self._once.is_first(call.tool) and (
            warning := count_warning(call.tool, call.tool.place, need, call.job_order)
        ):
            logger.warning("%s", warning)
        if cache and call.tool.allows_reuse:
            task.lookup = Lookup(cache, call, step)
        if task.lookup or not step.fit.refused:
            call.image = self._images.source_of(call)

    def add_retry(self, task: Task, need: Need, how: str) -> None:
        """Clear away a task's failed attempt, and make one that avoids the same GPUs and host."""
        failed = task.attempts[-1]
        failed.sequel, failed.outputs, failed.held_log = how, None, []
        logger.info("[job %s] is tried again %s", task.name, how)
        if failed.folder and task.call.context.rm_tmpdir:
            remove_tree(failed.folder)
        step = self._add(task, need, time.time())
        step.avoid_gpus = self._retries.gpus_to_avoid(failed)
        lost = failed.outcome and failed.outcome.cause == CLUSTER and failed.outcome.host
        step.avoid_hosts = failed.step.avoid_hosts.union([lost] if lost else [])

    def learn(self, attempt: Attempt, outcome: Outcome) -> None:
        """Let later attempts profit from how this one has ended."""
        self._backend.learn(attempt.step, outcome, attempt.cause)
        if outcome.unasked_gpus:
            self._sightings.note(attempt.task.tool, outcome.unasked_gpus)

    def _add(self, task: Task, need: Need, queued: float) -> Step:
        call, fit = task.call, self._backend.assess(need)
        rank = rank_of(
            repeated=bool(task.attempts),
            gpu=fit.count_max > 0,
            depth=self._run.outline.stages.of(call).depth,
            sample=call.turn,
            size=call.size,
        )
        step = Step(
            name=task.name,
            need=need,
            fit=fit,
            tool=call.tool.place,
            workflow=self._run.outline.name,
            repeatable=self._retries.is_repeatable(task),
            rank=rank,
            log_out=call.context.default_stdout,
            log_err=call.context.default_stderr,
            attempt=len(task.attempts) + 1,
        )
        task.attempts.append(Attempt(task, step, queued))
        return step
