"""Every move of a task from one state to the next. All of it runs in the main thread.

The methods are in the order of a task's life. `states.TRANSITIONS` lists the moves.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from cwl_cuda.backends.step import Step
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import remove_tree
from cwl_cuda.base.log import Once, logger
from cwl_cuda.runner.cwl.call import ToolCall
from cwl_cuda.runner.cwl.errors import message_of
from cwl_cuda.runner.cwl.shims.images import ImageSource
from cwl_cuda.runner.cwl.survey import refusal
from cwl_cuda.runner.results.cache import CacheError
from cwl_cuda.runner.results.checksums import StoppedError
from cwl_cuda.runner.results.lookup import Lookup
from cwl_cuda.runner.results.reuse import Hit
from cwl_cuda.runner.results.store import BusyError
from cwl_cuda.runner.tasks.attempt_maker import AttemptMaker
from cwl_cuda.runner.tasks.duplicates import Duplicates
from cwl_cuda.runner.tasks.endings import Endings
from cwl_cuda.runner.tasks.execution import Execution
from cwl_cuda.runner.tasks.images import Images
from cwl_cuda.runner.tasks.link_mounts import LinkMounts
from cwl_cuda.runner.tasks.output_tail import OutputTail
from cwl_cuda.runner.tasks.preparation import Gate, Preparations
from cwl_cuda.runner.tasks.retries import Decisions, Retries
from cwl_cuda.runner.tasks.run import Run
from cwl_cuda.runner.tasks.states import TRANSITIONS, State, TaskTable
from cwl_cuda.runner.tasks.task import Attempt, Task
from cwl_cuda.runner.tasks.throttle import Throttle
from cwl_cuda.runner.tasks.verdicts import searches_for
from cwl_cuda.runner.tasks.workers import Lane, Workers

_NO_TIME = "It would have been tried again, but the run was ending. Run it again."
_ASK_AGAIN = 0.2  # seconds between looks at a result that another run is making


class Lifecycle:
    """Holds a run's tasks, and moves them."""

    def __init__(self, run: Run, workers: Workers) -> None:
        self.tasks: TaskTable[Task] = TaskTable()
        self.searches = Lane(workers)
        self.endings = Endings(run)
        self._run, self._backend, self._driver = run, run.backend, run.driver
        self._workers = workers
        self._images = Images(workers, self._after_fetch, run.backend)
        self._retries = Retries(run.backend, run.outline.keeps_going)
        self._by_step: dict[Step, Task] = {}  # the QUEUED tasks, as the back end knows them
        self.suspicions = self._retries.suspicions
        self._duplicates, self._throttle = Duplicates(), Throttle()
        self._attempts = AttemptMaker(run, self._images, self._retries)
        self._links = LinkMounts()
        self._preparations = Preparations(run.backend)
        self._cancelled: set[str | None] = set()  # the names of steps and samples
        self._next_wake = math.inf
        self._once = Once()

    @property
    def is_at_rest(self) -> bool:
        """Whether no task can move until the postponed failures are decided."""
        tasks = self.tasks
        if len(tasks) > len(tasks[State.UNDECIDED]) + len(tasks[State.DUPLICATE]):
            return False
        return all(task.wake_at == math.inf for task in tasks[State.DUPLICATE])

    def add(self, call: ToolCall) -> None:
        """Make a NEW task."""
        self.tasks.add(task := Task(call))
        self._links.note(call)
        self._run.observer.task_added(task)

    def admit(self, task: Task) -> None:
        """Send a NEW task on its way: to the cache, to its image, or into the queue."""
        if self._is_cancelled(task):
            self._cancel(task)
            return
        with self._handling_errors(task):
            if not task.attempts:
                self._attempts.add_first(task)
            step = task.attempts[-1].step
            if task.call.context.force_docker_pull and self._images.is_missing(task.call):
                self._fetch(task)  # first, because the new image decides what is a hit
            elif task.lookup and task.is_cached:
                count = step.fit.count_min if step.fit.refused else self._backend.obtainable(step)
                self.tasks.move(task, State.SEARCHING)
                search = functools.partial(_search, task, task.lookup, count)
                self.searches.add(step.rank, search, functools.partial(self._after_search, task))
            else:
                self._enqueue(task)

    def _after_search(self, task: Task, search: Future[Hit | None]) -> None:
        if task.state is not State.SEARCHING:  # it was cancelled
            self._release_key(task)
            return
        with self._handling_errors(task):
            if hit := search.result():
                self._use(task, hit)
            elif twin := self._duplicates.failed_twin(task):
                raise CwlCudaError(f"it is the same step as {twin}, which failed.")
            else:
                self._enqueue(task)

    def _use(self, task: Task, hit: Hit) -> None:
        logger.info("[job %s] Using cached output in %s", task.name, hit.folder)
        self._run.outline.provenance.record_cached(task.tool, task.name, hit.outputs)
        self._end(task, State.CACHED, hit.outputs)

    def _wait_for_duplicate(self, task: Task, key: str | None) -> None:
        """Wait for the task of this run that has reserved the key, or else for another run."""
        subject = ("duplicate", task.tool if task.call.sample else task.name)
        self._once.say(f"[job {task.name}] waits for an identical job", subject, logging.INFO)
        self._release_key(task)
        self.tasks.move(task, State.DUPLICATE)
        if key and self._run.cache and self._run.cache.is_reserved(key):
            self._duplicates.add(task, key)
            task.wake_at = math.inf
        else:
            self._wake_later(task, _ASK_AGAIN)

    def _release_key(self, task: Task) -> None:
        """Give up a task's reservation in the cache, and let its duplicates search again."""
        key = task.lookup.release() if task.lookup else None
        for duplicate in reversed(self._duplicates.take(key)):
            self.tasks.move(duplicate, State.NEW, first=True)

    def _wake_later(self, task: Task, seconds: float) -> None:
        task.wake_at = time.monotonic() + seconds
        self._next_wake = min(self._next_wake, task.wake_at)

    def wake_sleepers(self) -> float:
        """Wake the PAUSED and DUPLICATE tasks whose time has come. Return the next such time."""
        if (now := time.monotonic()) >= self._next_wake:
            sleepers = [*self.tasks[State.PAUSED], *self.tasks[State.DUPLICATE]]
            for task in (task for task in reversed(sleepers) if task.wake_at <= now):
                self.tasks.move(task, State.NEW, first=True)
            later = (task.wake_at for task in sleepers if task.wake_at > now)
            self._next_wake = min(later, default=math.inf)
        return self._next_wake

    def _fetch(self, task: Task) -> None:
        self.tasks.move(task, State.FETCHING)
        self._images.fetch_for(task)

    def _after_fetch(
        self, source: ImageSource, tasks: list[Task], error: BaseException | None
    ) -> None:
        if self._run.cache:
            self._run.cache.images.forget(source)
        for task in (task for task in reversed(tasks) if task.state is State.FETCHING):
            with self._handling_errors(task):
                if error:
                    raise (task.call.image or source).as_cwltool_would(error)
                task.attempts[-1].queued = time.time()
                self.tasks.move(task, State.NEW, first=True)

    def _enqueue(self, task: Task) -> None:
        step = task.attempts[-1].step
        if step.fit.refused:
            raise CwlCudaError(refusal(step.name, step.need, step.fit.problem))
        if self._images.is_missing(task.call):
            self._fetch(task)
        elif self._throttle.enter(task):
            self._prepare_or_queue(task)
        else:
            self.tasks.move(task, State.THROTTLED)

    def _pass_place_on(self, task: Task) -> None:
        if not self._backend.ending and (following := self._throttle.leave(task)):
            self._prepare_or_queue(following)

    def _prepare_or_queue(self, task: Task) -> None:
        if not self._preparations.can_prepare(task):
            self._queue(task)
        else:
            self._preparations.add(task)
            if task.tool.has_slow_staging:
                self.tasks.move(task, State.PREPARING)
            else:
                self._queue(task)

    def _queue(self, task: Task) -> None:
        self._backend.enqueue(step := task.attempts[-1].step)
        self._by_step[step] = task
        self.tasks.move(task, State.QUEUED)

    def prepare_ahead(self) -> None:
        """Begin to prepare the attempts that are next for the GPUs."""
        held = sum(task.attempts[-1].step.gpu_count for task in self.tasks[State.RUNNING])
        for attempt, has_room in self._preparations.take_due(held):
            arrived = functools.partial(self._after_preparing, attempt.task)
            if has_room:
                gate = Gate(functools.partial(self._workers.call_soon, arrived))
                self._preparations.gates[attempt] = gate
                self._execute(attempt, gate)
            else:
                arrived()

    def _after_preparing(self, task: Task) -> None:
        if task.state is State.PREPARING:
            self._queue(task)

    def start(self, step: Step) -> None:
        """Run the attempt of a QUEUED task, which the back end has made ready."""
        task = self._by_step.pop(step)
        if task.state is State.CANCELLED:  # the back end could not withdraw it
            self._backend.release(step)
            return
        attempt = task.attempts[-1]
        attempt.began = time.monotonic()
        if step.refusal:
            self._release_grant(attempt)
            self._fail_to_start(task, CwlCudaError(refusal(step.name, step.need, step.refusal)))
            return
        self.tasks.move(task, State.RUNNING)
        self.suspicions.after_start(step)
        step.by_index = task.tool in self._retries.wants_indices
        attempt.tail.search_for(searches_for(step, bool(self._retries.rules(task).retries)))
        if not self._preparations.open_gate(attempt, granted=True):
            self._execute(attempt, None)

    def _execute(self, attempt: Attempt, gate: Gate | None) -> None:
        task, step, run = attempt.task, attempt.step, self._run
        if step.need.gpu or task.call.sample or self._retries.rules(task).retries:
            step.watcher, attempt.is_watched = attempt.tail.add, True
        image, provenance = self._images.name_for_engine(task.call), run.outline.provenance
        execution = Execution(
            attempt,
            self._backend,
            provenance,
            run.observer,
            self._links,
            image,
            gate,
            self._workers.wake,
        )
        self._workers.submit(execution.run, functools.partial(self._after_attempt, attempt))

    def _after_attempt(self, attempt: Attempt, execution: Future[None]) -> None:
        task, outcome = attempt.task, attempt.outcome
        if task.state is not State.RUNNING:  # it was prepared, and then given up
            return
        if outcome and not outcome.stopped:
            self._attempts.learn(attempt, outcome)
            self._driver.hurry(task.call, (outcome.ended or 0) - (outcome.started or 0))
        self._release_grant(attempt)
        if attempt.in_place and self._run.cache:
            self._run.cache.contents.forget_listings()
        if attempt.cache_error:
            attempt.held_log.clear()  # it tells of the same full disk
            self.endings.stop_run(attempt.cache_error)
        with self._handling_errors(task):
            execution.result()
        if task.state is not State.RUNNING:
            return
        if attempt.hit:
            self._use(task, attempt.hit)
        elif attempt.step.cancelled and attempt.status != "success":
            self._end(task, State.CANCELLED, None, "permanentFail")
        elif outcome and outcome.unmet_hint:
            self._start_afresh(attempt)
        elif attempt.stopped:
            logger.info("[job %s] was stopped", task.name)
            self.stop(task)
        elif attempt.status == "success":
            self.endings.log_success(attempt)
            decisions = self._retries.after_success(attempt)
            self._end(task, State.SUCCEEDED, attempt.outputs)
            self._follow(decisions)
        else:
            self._judge(attempt)

    def _start_afresh(self, attempt: Attempt) -> None:
        """Forget an attempt that never began, so that the back end assesses the task again."""
        task = attempt.task
        if attempt.folder:
            remove_tree(attempt.folder)
        self._release_key(task)
        task.attempts.clear()
        self.tasks.move(task, State.NEW, first=True)

    def _judge(self, attempt: Attempt) -> None:
        task = attempt.task
        self.tasks.move(task, State.UNDECIDED)
        self._run.observer.attempt_failed(attempt)
        self._follow(self._retries.after_failure(attempt))
        if task.state is State.UNDECIDED and not task.call.sample:
            self._release_key(task)  # its verdict may depend on how its duplicates fare

    def _release_grant(self, attempt: Attempt) -> None:
        attempt.released = time.time()
        attempt.tail, attempt.step.watcher = OutputTail(), None
        self._backend.release(attempt.step)
        self.suspicions.after_release(attempt.step)
        self._pass_place_on(attempt.task)

    def decide_failures(self) -> bool:
        """Finalize the failures that were postponed in case the GPU was at fault.

        Return True if there were any.
        """
        decisions = self._retries.decide_all()
        self._follow(decisions)
        return bool(decisions)

    def _follow(self, decisions: Decisions) -> None:
        for task, plan in decisions:
            if plan.need and not self._backend.ending:
                self._attempts.add_retry(task, plan.need, plan.message)
                self.tasks.move(task, State.PAUSED if plan.pause else State.NEW, first=True)
                if plan.pause:
                    self._wake_later(task, plan.pause)
            else:
                self._fail(task, _NO_TIME if plan.need else plan.message)

    def _fail(self, task: Task, advice: str) -> None:
        attempt = task.attempts[-1]
        attempt.sequel = advice
        self.endings.log_failure(attempt)
        self._duplicates.note_failure(task)
        self._end(task, State.FAILED, self.endings.outputs_of_failure(attempt), attempt.status)

    def _fail_to_start(self, task: Task, error: BaseException) -> None:
        self.endings.log_error(task, error)
        task.problem = message_of(error)
        self._end(task, State.FAILED, None, "permanentFail")

    def cancel(self, name: str) -> None:
        """Cancel the sample or the step that has this name, even if it has not yet begun."""
        logger.warning("%s is cancelled.", name)
        self._cancelled.add(name)
        self._driver.cancel(name)
        for task in filter(self._is_cancelled, self.tasks.everything()):
            self._cancel(task)

    def _is_cancelled(self, task: Task) -> bool:
        return task.name in self._cancelled or task.call.sample in self._cancelled

    def _cancel(self, task: Task) -> None:
        if task.state is State.RUNNING:
            task.attempts[-1].step.cancelled = True  # it moves when its attempt has ended
            return
        if task.state is State.QUEUED and self._backend.withdraw(step := task.attempts[-1].step):
            del self._by_step[step]
        self._end(task, State.CANCELLED, None, "permanentFail")

    def stop(self, task: Task) -> None:
        """Give up a task, because the run is ending."""
        if task.attempts and task.attempts[-1].command_succeeded:  # it is collecting its outputs
            self.endings.keep(task, task.name, None)
        self._end(task, State.STOPPED, None, "permanentFail")

    def stop_all(self) -> None:
        """Give up every task that has not ended."""
        self.decide_failures()
        self.suspicions.announce_sick()
        for task in self.tasks.everything():
            self.stop(task)

    def _end(self, task: Task, state: State, outputs: Any, status: str = "success") -> None:
        """Move a task to a final state, and hand its result to the workflow."""
        self.tasks.move(task, state)
        if task.attempts:
            self._preparations.open_gate(task.attempts[-1], granted=False)
        if status == "success":
            self.endings.keep(task, task.name, outputs)
        self._release_key(task)
        self._pass_place_on(task)
        self._retries.forget(task)
        ending = {State.CANCELLED: "cancelled", State.STOPPED: "stopped"}.get(state)
        reported = "cached" if state is State.CACHED else ending or status
        self._run.observer.task_ended(task, reported, outputs)
        task.attempts.clear()  # they refer to the task, so only the collector would free them
        self._driver.end_call(task.call, outputs, status, ending)

    @contextlib.contextmanager
    def _handling_errors(self, task: Task) -> Iterator[None]:
        """Let an error in preparing a task affect only that task, unless the cache is at fault."""
        try:
            yield
        except BusyError as busy:
            self._wait_for_duplicate(task, busy.key)
        except StoppedError:
            self.stop(task)
        except CacheError as error:
            self.endings.stop_run(error)
            self.stop(task)
        except Exception as error:
            if task.state not in TRANSITIONS:  # it has ended, so the workflow raised this
                raise
            self._fail_to_start(task, error)


def _search(task: Task, lookup: Lookup, gpu_count: int) -> Hit | None:
    """Search the cache in a worker, unless the task was cancelled while it waited for its turn."""
    return lookup.find(gpu_count) if task.state is State.SEARCHING else None
