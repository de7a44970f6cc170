"""A task's way through a run, from top to bottom: admitted, started, run, finished, delivered."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.errors import UnsupportedRequirement, WorkflowException
from cwltool.executors import TMPDIR_LOCK
from cwltool.process import shortname
from schema_salad.exceptions import ValidationException

from cwl_cuda.backends.base import STOPPED, Backend, Outcome, Step
from cwl_cuda.base.causes import CLUSTER
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import Once, logger
from cwl_cuda.launch.command import Command
from cwl_cuda.recovery.policy import Plan
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl import held_log
from cwl_cuda.runner.cwl.documents.tool import GpuTool, scattered_inputs
from cwl_cuda.runner.cwl.driver import WorkflowDriver
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.objects import file_objects
from cwl_cuda.runner.cwl.overrides import change_command, count_warning, note_sighting
from cwl_cuda.runner.cwl.shims.provenance import Provenance
from cwl_cuda.runner.cwl.survey import refusal
from cwl_cuda.runner.cwl.workspace import Folders
from cwl_cuda.runner.reporting.evidence import (
    examine,
    refuse_cut_off,
    searches_for,
    with_hidden_failure,
)
from cwl_cuda.runner.reporting.failure_logs import FailureLogs
from cwl_cuda.runner.reporting.reporter import Reporter
from cwl_cuda.runner.results.cache import Cache, CacheError, Draft, Hit
from cwl_cuda.runner.results.checksums import StoppedError
from cwl_cuda.runner.results.kept import Finished
from cwl_cuda.runner.results.links import settle_links
from cwl_cuda.runner.results.store import BusyError
from cwl_cuda.runner.tasks.images import Images
from cwl_cuda.runner.tasks.output_tail import OutputTail
from cwl_cuda.runner.tasks.retries import Decisions, Retries, blamed
from cwl_cuda.runner.tasks.task import Attempt, Task, resources_of
from cwl_cuda.scheduling.order import rank_of

_NO_TIME = "It would have been tried again, but the run was ending. Run it again."


class TaskLifecycle:
    """Moves tasks from one state to the next. All but `run` is for the main thread."""

    def __init__(
        self,
        backend: Backend,
        needs: NeedEvaluator,
        driver: WorkflowDriver,
        reporter: Reporter,
        provenance: Provenance,
        cache: Cache | None,
        finished: list[Finished],
        context: RuntimeContext,
    ) -> None:
        self.waiting: dict[Step, Attempt] = {}  # in the back end's queue
        self.parked: list[Task] = []  # while an identical job makes their result
        self.paused: dict[Task, float] = {}  # until this time, before their next attempt
        self.images = Images(backend.remote)  # with the tasks that wait for one
        self.error: BaseException | None = None  # to raise once the finished outputs are safe
        self._backend = backend
        self._needs = needs
        self._driver = driver
        self._reporter = reporter
        self._provenance = provenance
        self._cache = cache
        self._finished = finished
        self._retries = Retries(backend, context.on_error == "continue")
        self._logs = FailureLogs(context.log_dir)
        self._warned: set[GpuTool] = set()
        self._once = Once()

    @property
    def ending(self) -> bool:
        """Whether the run starts nothing more."""
        return self._backend.draining or self._backend.stop.is_set()

    def unstarted(self) -> Iterator[Task]:
        """Yield the tasks that are ready, and are not running."""
        yield from (attempt.task for attempt in self.waiting.values())
        yield from (*self.images.tasks, *self.parked, *self.paused, *self._driver.arrivals)

    def admit(self, task: Task) -> None:
        """Queue a task's attempt, unless its result is cached or it cannot run."""
        with self._failing_on_error(task):
            if not task.attempts:
                need = self._needs.with_inputs(task.tool, task.job_order, task.context)
                self._add_attempt(task, need, task.queued)
                self._warn_once(task)
                task.cacheable = bool(self._cache) and task.tool.allows_reuse
            attempt = task.attempts[-1]
            step, fit = attempt.step, attempt.step.fit
            if fit.problem and not fit.refused:
                where = step.need.gpu.where if step.need.gpu else ""
                self._once.say(f"{where}: {task.name} {fit.fallback()}", (where, fit.problem))
            if task.cacheable or not fit.refused:
                task.image = self.images.source_of(task)
            if task.context.force_docker_pull and self.images.holds(task):
                return
            if self._cache and task.cacheable:
                count = fit.count_min if fit.refused else self._backend.obtainable(step)
                if hit := self._cache.find(task, count):
                    self._use(task, hit)
                    return
            if fit.refused:
                raise CwlCudaError(refusal(step.name, step.need, fit.problem))
            if not self.images.holds(task):
                self._enqueue(attempt)

    def _warn_once(self, task: Task) -> None:
        if task.tool not in self._warned:
            self._warned.add(task.tool)
            name = task.step.tool or task.name
            if warning := count_warning(task.tool, name, task.step.need, task.job_order):
                logger.warning("%s", warning)

    def admit_fetched(self) -> None:
        """Queue the tasks whose images have come, and fail those whose images will not."""
        fetched = list(self.images.collect())
        for task, _ in fetched if self._cache else ():
            if self._cache and task.image:
                self._cache.images.forget(task.image)
        for task, error in fetched:
            with self._failing_on_error(task):
                if error:
                    raise error
                task.attempts[-1].queued = time.time()
                self.admit(task)

    def _enqueue(self, attempt: Attempt) -> None:
        self.waiting[attempt.step] = attempt
        self._backend.enqueue(attempt.step)

    def _add_attempt(self, task: Task, need: Need, queued: float) -> Step:
        fit, depth = self._backend.assess(need), self._driver.stages.of(task).depth
        rank = rank_of(
            repeated=bool(task.attempts), gpu=fit.count_max > 0, depth=depth, size=task.size
        )
        step = Step(
            name=task.name,
            need=need,
            fit=fit,
            tool=self._reporter.tool_name(task),
            workflow=self._reporter.report.workflow,
            repeatable=self._retries.is_repeatable(task),
            rank=rank,
            log_out=task.context.default_stdout,
            log_err=task.context.default_stderr,
            attempt=len(task.attempts) + 1,
        )
        task.attempts.append(Attempt(task, step, queued))
        return step

    def _use(self, task: Task, hit: Hit) -> None:
        logger.info("[job %s] Using cached output in %s", task.name, hit.folder)
        self._provenance.record_cached(task.tool, task.name, hit.outputs)
        self._deliver(task, hit.outputs, "success", "cached")

    def start(self, step: Step) -> Attempt | None:
        """Return, with its job, the attempt that the back end has made ready."""
        attempt = self.waiting.pop(step)
        attempt.began = time.monotonic()
        with self._failing_on_error(attempt.task):
            try:
                self._make_job(attempt)
            finally:
                if attempt.job is None:
                    self._release(attempt)
        return attempt if attempt.job else None

    def _make_job(self, attempt: Attempt) -> None:
        task, step = attempt.task, attempt.step
        if step.refusal:
            raise CwlCudaError(refusal(step.name, step.need, step.refusal))
        attempt.folders = Folders.fresh(task.context)
        context = task.context
        found = self._cache and task.cacheable and self._cache.begin(task, step.gpu_count)
        if isinstance(found, Hit):
            self._use(task, found)
            return
        if isinstance(found, Draft):
            folder = str(found.entry.folder)
            logger.info("[job %s] Output of job will be cached in %s", task.name, folder)
            attempt.folders = replace(attempt.folders, outdir=folder)
            context = task.tool.without_checksums(context)
        else:
            attempt.own_folder = attempt.folders.outdir
        context = attempt.folders.applied_to(context)
        context.name, context.cachedir = task.name, None
        resources = resources_of(step, step.gpu_count)
        job = task.tool.make_job(task.job_order, attempt.receive, context, resources)
        job.name = task.name  # cwltool renames it if an earlier run in this process had the name
        job.image = self.images.image_of(task)
        job.run_command = functools.partial(self._run_command, attempt)
        job.set_attempt(step.attempt)
        task.in_place = job.updates_in_place()
        may_repeat = bool(self._retries.rules(task).retries)
        if step.need.gpu or may_repeat:
            attempt.tail = OutputTail(searches_for(step, may_repeat))
            step.watcher = attempt.tail.add
        attempt.context = self._provenance.begin(job, task.name)
        attempt.job = job

    def run(self, attempt: Attempt) -> Attempt:
        """Run the job, in a thread of its own. It stages, calls `_run_command`, and collects."""
        try:
            attempt.job.run(attempt.context, TMPDIR_LOCK)
        except BaseException as error:
            attempt.error, attempt.status = error, "permanentFail"
        finally:
            held_log.hold(None)
        if attempt.status != "success" and not attempt.stopped:
            attempt.evidence = examine(attempt, self._logs, self._reporter.secrets)
        if self._cache and attempt.task.cacheable:
            exit_code = attempt.exit_code if attempt.status == "success" else None
            try:
                self._cache.save(attempt.task, attempt.job, attempt.outputs, exit_code)
            except CacheError as error:
                attempt.cache_error = error
        return attempt

    def _run_command(self, attempt: Attempt, command: Command) -> int:
        held_log.hold(attempt.held_log)
        command = change_command(command, attempt.task.tool, self._backend.settings)
        attempt.in_backend, attempt.captured = True, (command.stdout, command.stderr)
        try:
            with as_workflow_errors():
                attempt.outcome = outcome = (
                    Outcome(stopped=True)
                    if self.ending
                    else self._backend.run(attempt.step, command)
                )
        finally:
            attempt.in_backend = False
        if outcome.stopped:
            raise WorkflowException(STOPPED)
        code = 1 if outcome.exit_code is None else outcome.exit_code  # cwltool needs one
        if attempt.job.is_success(code) and not outcome.failure:
            attempt.outcome = outcome = with_hidden_failure(
                attempt, outcome, self._reporter.secrets
            )
        job = attempt.job
        settle_links(job.outdir, job.host_paths(), [job.tmpdir, job.stagedir])
        if outcome.cut_off:
            attempt.job.inspect_outputs(functools.partial(refuse_cut_off, outcome.cut_off))
        if outcome.failure or outcome.exit_code is None:
            attempt.job.fail_with(code)
        attempt.command_succeeded = attempt.job.is_success(code)
        if not attempt.command_succeeded:
            self._provenance.omit_outputs(attempt.context)
        return code

    def finish(self, attempt: Attempt) -> None:
        """Free what an attempt held, and pass its result on or have it repeated."""
        task, outcome = attempt.task, attempt.outcome
        if outcome and not outcome.stopped:
            self._backend.learn(attempt.step, outcome, attempt.cause)
            if outcome.unasked_gpus:
                note_sighting(task.tool, outcome.unasked_gpus)
            self._driver.hurry(task, (outcome.ended or 0) - (outcome.started or 0))
        self._release(attempt)
        self._provenance.record_gpus(attempt.context, attempt.outcome)
        attempt.job = attempt.context = attempt.tail = attempt.step.watcher = None
        if self._cache:
            self._cache.release(task)
        if attempt.cache_error:
            attempt.held_log.clear()  # it tells of the same disk
            task.cacheable = False
            self._end_run(attempt.cache_error)
        if attempt.stopped:
            logger.info("[job %s] was stopped", task.name)
            self.abandon(task)
        elif attempt.status == "success":
            held_log.release(attempt.held_log)
            decisions = self._retries.after_success(attempt)
            self._deliver(task, attempt.outputs, attempt.status)
            self._follow(decisions)
        else:
            self._reporter.announce_failure(attempt)
            self._follow(self._retries.after_failure(attempt))

    def _release(self, attempt: Attempt) -> None:
        if (grant := attempt.step.grant) and not (attempt.outcome and attempt.outcome.started):
            attempt.idle_grant = grant.ending_now()
        self._backend.release(attempt.step)

    def decide_failures(self) -> bool:
        """Let the failures stand that were waiting for word of their GPUs. Tell if any were."""
        decisions = self._retries.decide_all()
        self._follow(decisions)
        return bool(decisions)

    def _follow(self, decisions: Decisions) -> None:
        for task, plan in decisions:
            if plan.need and not self.ending:
                self._repeat(task, plan, plan.need)
            else:
                self._fail(task, _NO_TIME if plan.need else plan.words)

    def _repeat(self, task: Task, plan: Plan, need: Need) -> None:
        failed = task.attempts[-1]
        failed.sequel, failed.outputs, failed.held_log = plan.words, None, []
        logger.info("[job %s] is tried again %s", task.name, plan.words)
        if failed.folders and task.context.rm_tmpdir:
            remove_tree(failed.folders.outdir)
        step = self._add_attempt(task, need, time.time())
        step.avoid_gpus = failed.step.avoid_gpus.union(blamed(failed))
        lost = failed.outcome and failed.outcome.cause == CLUSTER and failed.outcome.host
        step.avoid_hosts = failed.step.avoid_hosts.union([lost] if lost else [])
        if plan.pause:
            self.paused[task] = time.monotonic() + plan.pause
        else:
            self._driver.arrivals.appendleft(task)

    def _fail(self, task: Task, advice: str) -> None:
        attempt = task.attempts[-1]
        attempt.sequel, error = attempt.advice or advice, attempt.error
        if attempt.outcome and attempt.outcome.failure:
            logger.error("[job %s] %s", task.name, attempt.outcome.failure)
        else:
            held_log.release(attempt.held_log)
        if error:
            self._note_error(task, error)
        outputs = attempt.outputs
        if scattered_inputs(task.context):  # half a result must not stand among the whole ones
            if any(item.get("size", 1) for item in file_objects(outputs)):
                self._finished.append(
                    Finished(f"{task.name}.failed", outputs, attempt.own_folder, {})
                )
            outputs = None
        self._deliver(task, outputs, attempt.status)

    def abandon(self, task: Task) -> None:
        """Give up a task, because the run is ending."""
        self._deliver(task, None, "permanentFail", "stopped")

    def close(self) -> None:
        """End the run."""
        self._logs.close()

    def _deliver(self, task: Task, outputs: Any, status: str, reported: str | None = None) -> None:
        last = task.attempts[-1] if task.attempts else None
        # A stop can come while cwltool reads the outputs of a command that has succeeded.
        if status == "success" or (reported == "stopped" and last and last.command_succeeded):
            folder = last.own_folder if last else None
            self._finished.append(
                Finished(task.name, outputs, folder, scattered_inputs(task.context))
            )
        if self._cache:
            self._cache.forget(task)
        self._retries.forget(task)
        self._reporter.add(task, reported or status)
        task.attempts.clear()  # which refer to the task, so only the collector would free them
        if status != "success" and not (outputs or (outputs == {} and task.context.toplevel)):
            # Nulls, or the workflow would add an error for each.
            outputs = {shortname(port["id"]): None for port in task.tool.tool["outputs"]}
        self._driver.deliver(task.callback, outputs, status, stopped=reported == "stopped")

    @contextlib.contextmanager
    def _failing_on_error(self, task: Task) -> Iterator[None]:
        """Fail the task alone, whatever its document or its inputs make cwltool raise."""
        try:
            yield
        except BusyError:
            self._once.say(f"[job {task.name}] waits for an identical job", level=logging.INFO)
            if self._cache:
                self._cache.release(task)
            self.parked.append(task)
        except StoppedError:
            self.abandon(task)
        except CacheError as error:
            self._end_run(error)
            self.abandon(task)
        except Exception as error:
            self._note_error(task, error)
            task.problem = _words(error)
            self._deliver(task, None, "permanentFail")

    def _note_error(self, task: Task, error: BaseException) -> None:
        """Log a task's error, or keep for the end one that cwltool has its own exit code for."""
        if task.context.toplevel or isinstance(error, UnsupportedRequirement | SystemExit):
            self.error = self.error or error
        else:
            trace = error if task.context.debug else None
            logger.error("[job %s] %s", task.name, _words(error), exc_info=trace)

    def _end_run(self, error: Exception) -> None:
        self.error = self.error or error
        self._backend.stop.set()


def _words(error: BaseException) -> str:
    expected = isinstance(error, CwlCudaError | WorkflowException | ValidationException | OSError)
    return str(error) if expected else f"{type(error).__name__}: {error}"
