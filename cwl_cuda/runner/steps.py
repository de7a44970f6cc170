"""The life of one task: admitted, looked for in the cache, started, and finished."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.executors import TMPDIR_LOCK
from cwltool.process import shortname
from schema_salad.exceptions import ValidationException

from cwl_cuda.backends.base import Backend, Step
from cwl_cuda.backends.local.process import STOPPED
from cwl_cuda.base import baton
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import Once, logger
from cwl_cuda.launch.command import Command
from cwl_cuda.runner.cache import CacheEntry, is_cacheable
from cwl_cuda.runner.errors import as_workflow_errors
from cwl_cuda.runner.feed import Feed
from cwl_cuda.runner.ledger import Ledger
from cwl_cuda.runner.needs import Needs
from cwl_cuda.runner.provenance import Provenance
from cwl_cuda.runner.survey import refusal
from cwl_cuda.runner.task import Task
from cwl_cuda.runner.tool import Resources, settled
from cwl_cuda.runner.workspace import name_folders

_MOST_PROBES = 16  # counts under which a refused step is looked for in the cache


@dataclass(eq=False)
class Running:
    """A task that has its job."""

    task: Task
    step: Step
    context: RuntimeContext
    job: Any = None
    outputs: Any = None
    status: str = "permanentFail"
    error: BaseException | None = None
    launched: bool = False  # whether it has, or may have, a process

    def receive(self, outputs: Any, status: str) -> None:
        """Keep the job's result for the main thread."""
        self.outputs, self.status = outputs, status

    def run(self) -> Running:
        """Run the job. This is the only part of a step's life outside the main thread."""
        try:
            with baton.turn():
                self.job.run(self.context, TMPDIR_LOCK)
        except BaseException as error:
            self.error = error
        return self


class Steps:
    """Moves tasks from one state to the next."""

    def __init__(
        self, backend: Backend, needs: Needs, feed: Feed, ledger: Ledger, provenance: Provenance
    ) -> None:
        self.waiting: dict[Step, Task] = {}  # in the back end's queue
        self.parked: list[Task] = []  # while an identical job makes their result
        self._backend = backend
        self._needs = needs
        self._feed = feed
        self._ledger = ledger
        self._provenance = provenance
        self._making: dict[str, Task] = {}  # by folder in the cache
        self._once = Once()
        self._numbers = itertools.count(1)

    def admit(self, task: Task) -> None:
        """Queue a task, unless its result is cached or it cannot run."""
        self._guarded(task, lambda: self._admit(task))

    def start(self, step: Step) -> Running | None:
        """Return the job of a step that the back end has made ready."""
        task = self.waiting.pop(step)
        running = Running(task, step, task.context)
        self._guarded(task, lambda: self._make_job(running))
        if running.job is None:
            self._backend.release(step)
            return None
        return running

    def finish(self, running: Running) -> None:
        """Free what a step held, and pass its result on."""
        task = running.task
        self._backend.release(running.step)
        self._provenance.record_gpus(running.context, task.outcome)
        if entry := task.cache.get(running.step.gpu_count):
            entry.close(running.status)
        if task.outcome and task.outcome.failure == STOPPED:
            self.abandon(task)
        else:
            self._conclude(task, running.outputs, running.status)

    def abandon(self, task: Task) -> None:
        """Give up a task, because the run is ending."""
        self._conclude(task, None, "permanentFail", "stopped")

    def _conclude(self, task: Task, outputs: Any, status: str, reported: str | None = None) -> None:
        self._unclaim(task)
        task.cache.clear()
        self._ledger.add(task, reported or status)
        if outputs is None:  # nulls, or the workflow would add an error for each
            outputs = {shortname(port["id"]): None for port in task.tool.tool["outputs"]}
        self._feed.deliver(task.callback, outputs, status)

    def _unclaim(self, task: Task) -> None:
        for entry in task.cache.values():
            entry.close()
            if self._making.get(entry.folder) is task:
                del self._making[entry.folder]

    def _guarded(self, task: Task, work: Callable[[], None]) -> None:
        """As in cwltool, an error here is the run's for a lone tool, and else the step's."""
        try:
            work()
        except (CwlCudaError, WorkflowException, ValidationException, OSError) as error:
            self._conclude(task, None, "permanentFail")
            if task.context.toplevel:
                raise
            logger.error("[job %s] %s", task.name, error, exc_info=task.context.debug)

    def _admit(self, task: Task) -> None:
        if task.step is None:
            context = task.context
            need = self._needs.with_inputs(task.tool, task.job_order, context)
            task.step = Step(name=task.name, need=need, fit=self._backend.assess(need))
            task.step.log_out, task.step.log_err = context.default_stdout, context.default_stderr
        step, fit = task.step, task.step.fit
        if fit.problem and not fit.refused:
            where = step.need.gpu.where if step.need.gpu else ""
            self._once.say(f"{where}: {task.name} {fit.fallback()}", (where, fit.problem))
        if is_cacheable(task) and self._settled_by_cache(task, step):
            return
        if fit.refused:
            raise CwlCudaError(refusal(step.name, step.need, fit.problem))
        self.waiting[step] = task
        self._backend.enqueue(step)

    def _settled_by_cache(self, task: Task, step: Step) -> bool:
        """Use a result made with at least the GPUs that the step would get now, or wait for one."""
        fit = step.fit
        low = fit.count_min if fit.refused else self._backend.obtainable(step)
        for count in range(min(fit.count_max, low + _MOST_PROBES), low - 1, -1):
            entry = self._entry(task, step, count)
            if self._use(task, entry, None if entry.folder in self._making else entry.look()):
                return True
        if not fit.refused:
            self._making[self._entry(task, step, low).folder] = task
        return False

    def _entry(self, task: Task, step: Step, count: int) -> CacheEntry:
        if count not in task.cache:
            simulated = bool(self._backend.settings.simulate)
            task.cache[count] = CacheEntry(task, _resources(step, count), simulated)
        return task.cache[count]

    def _use(self, task: Task, entry: CacheEntry, hit: bool | None) -> bool:
        """Act on a look at the cache, and tell whether that takes the task off our hands."""
        if hit is None:
            self._once.say(f"[job {task.name}] waits for an identical job", level=logging.INFO)
            self._unclaim(task)
            self.parked.append(task)
        elif hit:
            logger.info("[job %s] Using cached output in %s", task.name, entry.folder)
            results: list[Any] = []
            job = entry.replay(lambda outputs, _: results.append(outputs))
            context = self._provenance.begin(job, task.name)
            job.run(context)
            self._provenance.record_cached(context, task.name, results[0])
            self._conclude(task, results[0], "success", "cached")
        return hit is not False

    def _make_job(self, running: Running) -> None:
        task, step = running.task, running.step
        if step.refusal:
            raise CwlCudaError(refusal(step.name, step.need, step.refusal))
        resources = _resources(step, step.gpu_count)
        context = settled(task.context, lambda _: resources)
        context.name, context.cachedir = task.name, None
        name_folders(context, next(self._numbers))
        if is_cacheable(task):
            entry = self._entry(task, step, step.gpu_count)
            if self._use(task, entry, entry.look(to_write=True)):
                return
            logger.info("[job %s] Output of job will be cached in %s", task.name, entry.folder)
            context.outdir = entry.folder
        job = task.tool.make_job(task.job_order, running.receive, context)
        job.name = task.name  # cwltool renames it if an earlier run in this process had the name
        job.remote = self._backend.remote
        job.run_command = functools.partial(self._run_command, running)
        running.context = self._provenance.begin(job, task.name)
        running.job = job

    def _run_command(self, running: Running, command: Command) -> int:
        running.launched = True
        with as_workflow_errors():
            running.task.outcome = outcome = self._backend.run(running.step, command)
        running.launched = False
        if outcome.failure:
            raise WorkflowException(outcome.failure)
        return outcome.exit_code


def _resources(step: Step, count: int) -> Resources:
    """Return what `$(runtime)` holds for a step with so many GPUs."""
    need, fit = step.need, step.fit
    plain = {
        "cores": fit.cores,
        "ram": fit.ram,
        "tmpdirSize": need.tmpdir,
        "outdirSize": need.outdir,
    }
    return plain | {"cudaDeviceCount": count} if need.gpu else plain
