"""The main loop of a run: one thread that decides, and one for each step that runs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.process import Process

from cwl_cuda.backends.base import Backend
from cwl_cuda.base.log import logger
from cwl_cuda.runner.cwl.documents.tool import set_receiver
from cwl_cuda.runner.cwl.driver import WorkflowDriver
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.shims.deferred_tool import Callback
from cwl_cuda.runner.cwl.shims.provenance import Provenance
from cwl_cuda.runner.cwl.stages import Stages
from cwl_cuda.runner.reporting.progress import ProgressDisplay
from cwl_cuda.runner.reporting.reporter import Reporter
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.kept import Finished
from cwl_cuda.runner.tasks.lifecycle import TaskLifecycle
from cwl_cuda.runner.tasks.task import Attempt
from cwl_cuda.runner.tasks.workers import Workers

_POLL = 0.05  # seconds between looks at what cannot wake the loop
_IDLE = 0.25
_BREATH = 0.001  # between bursts of work, for the steps' threads to get their turn
_SLICE = 0.02  # of admitting, before steps get their turn to start
_STRAGGLERS = 1.0  # for steps without a process to notice a stop


class _Interrupted(BaseException):
    """Breaks out of long work, such as an expression or a checksum, on a signal."""


class Dispatcher:
    """Runs one process to its end."""

    def __init__(
        self,
        backend: Backend,
        needs: NeedEvaluator,
        reporter: Reporter,
        cache: Cache | None,
        finished: list[Finished],
    ) -> None:
        self._finished = finished
        self._cache = cache
        self.signal: int | None = None
        self.error: BaseException | None = None  # to raise once the finished outputs are safe
        self._backend = backend
        self._needs = needs
        self._reporter = reporter
        self._workers: Workers[Attempt] = Workers()
        self._running: set[Attempt] = set()
        self._interruptible = False
        self._unparked_at = 0.0

    def interrupt(self, number: int) -> None:
        """Handle a signal."""
        self.signal = self.signal or number
        self._backend.stop.set()
        self._workers.wake()
        if self._interruptible:
            self._interruptible = False
            raise _Interrupted

    def run(
        self, process: Process, job_order: Any, callback: Callback, context: RuntimeContext
    ) -> None:
        """Run until the process ends, fails or is interrupted. Nothing of it is left running."""

        def on_failure() -> None:
            if context.on_error != "continue":
                self._backend.drain()

        def on_end(outputs: Any, status: str) -> None:
            callback(outputs, status)
            if status != "success":
                on_failure()

        provenance = Provenance(process, job_order, context)
        driver = WorkflowDriver(Stages(process), provenance, self._backend.parallel, on_failure)
        tasks = TaskLifecycle(
            self._backend,
            self._needs,
            driver,
            self._reporter,
            provenance,
            self._cache,
            self._finished,
            context,
        )
        display = ProgressDisplay(self._backend, driver, self._reporter)
        set_receiver(context, driver)
        driver.begin(process.job(job_order, on_end, context))
        try:
            with self._keeping_errors():
                self._loop(driver, tasks, display)
                self._drain(tasks, display)
        except _Interrupted:
            pass
        finally:
            self._interruptible = False
            display.close()
            self._stop(tasks)
        self.error = tasks.error or self.error or self._backend.stop.error
        if not self.signal:
            with self._keeping_errors():
                driver.wind_up()

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Let no error keep the steps from being ended, or their outputs from being delivered."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def _loop(self, driver: WorkflowDriver, tasks: TaskLifecycle, display: ProgressDisplay) -> None:
        stuck = False
        while not tasks.ending:
            self._interruptible = True
            if self._wants_more(driver, tasks):
                driver.advance()
            self._admit(driver, tasks)
            self._interruptible = False
            if not self._awaits_rivals(driver, tasks):
                self._start(tasks)
            polling = tasks.parked or tasks.paused or tasks.images.busy
            if self._running or polling or tasks.waiting or driver.arrivals:
                stuck = False
                display.update(self._running, tasks.unstarted())
                if driver.arrivals or self._wants_more(driver, tasks):
                    pause = _BREATH * bool(self._running)
                elif polling or (driver.stale and self._backend.parallel):
                    pause = _POLL
                else:
                    pause = self._backend.poll_seconds if tasks.waiting else _IDLE
                self._collect(tasks, min(pause, _IDLE) if display.is_live else pause)
            elif not (driver.stale or tasks.decide_failures() or driver.deliver_failures()):
                if driver.ended or stuck:
                    if not (driver.ended or self._reporter.failed):
                        logger.error("Workflow cannot make any more progress.")
                    return
                driver.stale = stuck = True

    def _drain(self, tasks: TaskLifecycle, display: ProgressDisplay) -> None:
        """After a failure, let the running steps finish."""
        if self._running and not self._backend.stop.is_set():
            logger.warning(
                "Nothing new starts after a failure. The steps that are running finish first. "
                "Ctrl-C ends them."
            )
        while self._running and not self._backend.stop.is_set():
            display.update(self._running, ())
            self._collect(tasks, _IDLE)

    def _wants_more(self, driver: WorkflowDriver, tasks: TaskLifecycle) -> bool:
        if self._backend.parallel:
            return driver.is_due(urgent=not (tasks.waiting or driver.arrivals))
        # A serial run looks further only while its next step waits for something outside.
        return not (self._running or tasks.images.busy) and driver.is_due(urgent=True)

    def _awaits_rivals(self, driver: WorkflowDriver, tasks: TaskLifecycle) -> bool:
        """Tell whether GPUs would be divided before all who want them are in the queue."""
        fair = self._backend.settings.gpu_count == "fair"
        return bool(fair and driver.arrivals and len(tasks.waiting) < len(self._backend.gpus()))

    def _admit(self, driver: WorkflowDriver, tasks: TaskLifecycle) -> None:
        now = time.monotonic()
        if tasks.parked and not driver.arrivals and now - self._unparked_at > _POLL:
            self._unparked_at = now
            driver.arrivals.extend(tasks.parked)
            tasks.parked.clear()
        for task in [task for task, until in tasks.paused.items() if until <= now]:
            del tasks.paused[task]
            driver.arrivals.appendleft(task)
        tasks.admit_fetched()
        while driver.arrivals and time.monotonic() < now + _SLICE and not tasks.ending:
            tasks.admit(driver.arrivals.popleft())

    def _start(self, tasks: TaskLifecycle) -> None:
        for step in self._backend.ready() if tasks.waiting else ():
            if not tasks.ending and (attempt := tasks.start(step)):
                self._running.add(attempt)
                self._workers.submit(functools.partial(tasks.run, attempt))

    def _collect(self, tasks: TaskLifecycle, seconds: float) -> None:
        for attempt in self._workers.results(seconds):
            self._running.discard(attempt)
            with self._keeping_errors():
                tasks.finish(attempt)
        if self.error:
            self._backend.stop.set()

    def _stop(self, tasks: TaskLifecycle) -> None:
        if self._running:
            self._backend.stop.set()
        deadline = time.monotonic() + _STRAGGLERS
        while self._running and (
            time.monotonic() < deadline or any(each.in_backend for each in self._running)
        ):
            self._collect(tasks, _POLL)
        self._workers.close()
        tasks.decide_failures()
        for task in (*(attempt.task for attempt in self._running), *tasks.unstarted()):
            tasks.abandon(task)
        tasks.close()
