"""The main loop of a run. It decides when things happen, and `lifecycle` decides what happens.

Each round draws new tasks out of the workflow, admits them, starts those that the back end has
made ready, and then waits for a worker to finish.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Protocol

from cwl_cuda.base.log import logger
from cwl_cuda.runner.tasks.earlier_jobs import EarlierJobs
from cwl_cuda.runner.tasks.lifecycle import Lifecycle
from cwl_cuda.runner.tasks.run import Run
from cwl_cuda.runner.tasks.states import State, TaskTable
from cwl_cuda.runner.tasks.task import Task
from cwl_cuda.runner.tasks.workers import Workers

_POLL = 0.05  # seconds between looks at what cannot wake the loop
_IDLE = 0.25
_LONGEST_PAUSE = 1.0
_BREATH = 0.001  # between bursts of work, so that the workers get their turn
_SLICE = 0.02  # of admitting tasks, before the queued ones get their turn to start
_STRAGGLERS = 1.0  # for attempts without a process to notice a stop
_BACKLOG = (
    State.NEW,
    State.SEARCHING,
    State.FETCHING,
    State.THROTTLED,
    State.PREPARING,
    State.QUEUED,
)


class Display(Protocol):
    """What shows the run's progress to the user, and takes their requests."""

    def update(self, tasks: TaskTable[Task]) -> None:
        """Draw or log, if that is due."""

    def cancellations(self) -> list[str]:
        """Return the names of the steps and samples that the user has asked to cancel since."""

    def close(self) -> None:
        """Give the terminal back."""


class _Interrupted(BaseException):
    """Breaks out of a long expression when a signal comes."""


class MainLoop:
    """Runs one workflow to its end."""

    def __init__(self, run: Run, display: Display) -> None:
        self.signal: int | None = None
        self.error: BaseException | None = None  # to raise once the finished outputs are safe
        self._backend, self._driver = run.backend, run.driver
        self._display = display
        self._workers = Workers()
        self._lifecycle = Lifecycle(run, self._workers)
        self._tasks = self._lifecycle.tasks
        self._earlier_jobs = EarlierJobs(run, self._tasks)
        self._interruptible = False

    def interrupt(self, number: int) -> None:
        """Handle a signal."""
        self.signal = self.signal or number
        self._backend.stop.set()
        self._workers.wake()
        if self._interruptible:
            self._interruptible = False
            raise _Interrupted

    def run(self) -> None:
        """Run until the workflow ends, fails or is interrupted. Nothing of it is left running."""
        try:
            with self._keeping_errors():
                while not self._backend.ending and self._round():
                    continue
            with self._keeping_errors():
                self._let_running_steps_finish()
        except _Interrupted:
            pass
        finally:
            self._interruptible = False
            self._display.close()
            self._stop()
            self._earlier_jobs.close(
                is_complete=not self._backend.ending, is_stopped=bool(self.signal)
            )
        self.error = self._lifecycle.endings.error or self.error or self._backend.stop.error
        if not self.signal:
            with self._keeping_errors():
                self._driver.wind_up()

    def _round(self) -> bool:
        """Do one round, and return False if there is nothing left to do."""
        tasks, driver = self._tasks, self._driver
        next_wake = self._lifecycle.wake_sleepers()
        driver.note_backlog(sum(len(tasks[state]) for state in _BACKLOG))
        self._interruptible = True
        calls = driver.advance() if self._wants_more() else []
        self._interruptible = False
        for call in calls:
            self._lifecycle.add(call)
        self._admit()
        self._earlier_jobs.review()
        suspicions = self._lifecycle.suspicions
        suspicions.refresh()
        if tasks[State.QUEUED] and not (self._awaits_rivals() or suspicions.is_paused):
            for step in self._backend.ready():
                if not self._backend.ending:
                    self._lifecycle.start(step)
        self._lifecycle.prepare_ahead()
        self._attend_to_user()
        if self._lifecycle.is_at_rest:
            return driver.may_have_more or self._lifecycle.decide_failures() or driver.go_on()
        self._wait(max(0, min(self._pause(), next_wake - time.monotonic())))
        return True

    def _attend_to_user(self) -> None:
        for name in self._display.cancellations():
            self._lifecycle.cancel(name)
        self._display.update(self._tasks)

    def _wants_more(self) -> bool:
        """Tell whether to advance the workflow now."""
        tasks = self._tasks
        if self._backend.parallel:
            has_work = tasks[State.NEW] or tasks[State.QUEUED] or self._lifecycle.searches.is_brisk
            return self._driver.is_due(
                urgent=not (has_work or self._lifecycle.searches.has_backlog)
            )
        # A serial run looks further only while its next step waits for something outside the run.
        busy = any(
            tasks[state] for state in (*_BACKLOG, State.RUNNING) if state is not State.QUEUED
        )
        return not busy and self._driver.is_due(urgent=True)

    def _admit(self) -> None:
        """Admit NEW tasks for a short while, and wait that long for quick searches of the cache.

        A step must be in the queue before its predecessor's cores are given to other steps.
        """
        new, searches = self._tasks[State.NEW], self._lifecycle.searches
        deadline = time.monotonic() + _SLICE
        searches.advance()
        while (left := deadline - time.monotonic()) > 0 and not self._backend.ending:
            if new:
                self._interruptible = True
                self._lifecycle.admit(next(iter(new)))
                self._interruptible = False
            elif searches.is_brisk:
                self._wait(left)
            else:
                break
            searches.advance()

    def _awaits_rivals(self) -> bool:
        """Tell whether GPUs would be divided before all the steps that want them are queued."""
        coming = self._tasks[State.NEW] or self._lifecycle.searches.is_brisk
        fair = self._backend.settings.gpu_count == "fair"
        return bool(fair and coming and len(self._tasks[State.QUEUED]) < len(self._backend.gpus()))

    def _pause(self) -> float:
        """Return how long to wait for a worker, before the next round is due anyway."""
        if self._tasks[State.NEW] or self._wants_more():
            return _BREATH * bool(self._workers.busy)
        may_advance = self._driver.may_have_more and self._backend.parallel
        if may_advance or self._tasks[State.SEARCHING]:
            return _POLL
        return min(
            self._backend.poll_seconds if self._tasks[State.QUEUED] else _IDLE, _LONGEST_PAUSE
        )

    def _wait(self, seconds: float) -> None:
        for call in self._workers.wait(seconds):
            with self._keeping_errors():
                call()

    def _let_running_steps_finish(self) -> None:
        running, stop = self._tasks[State.RUNNING], self._backend.stop
        if running and not stop.is_set():
            logger.warning(
                "Nothing new starts after a failure. The steps that are running finish first. "
                "Ctrl-C ends them."
            )
        while running and not stop.is_set():
            self._attend_to_user()
            self._wait(_IDLE)

    def _stop(self) -> None:
        running = self._tasks[State.RUNNING]
        if running:
            self._backend.stop.set()
        deadline = time.monotonic() + _STRAGGLERS
        while running and (
            time.monotonic() < deadline or any(task.attempts[-1].in_backend for task in running)
        ):
            self._wait(_POLL)
        self._lifecycle.stop_all()
        while self._workers.busy and time.monotonic() < deadline:
            self._wait(_POLL)  # for prepared attempts to remove their folders
        self._workers.close()

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Keep an error for later, and start nothing more. The running steps are not harmed."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error, self._interruptible = self.error or error, False
            self._backend.drain()
