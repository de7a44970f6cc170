"""The main loop of a run: one thread that decides, and one for each step that runs."""

from __future__ import annotations

import logging
import time
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.process import Process

from cwl_cuda.backends.base import Backend
from cwl_cuda.base import baton
from cwl_cuda.base.log import logger
from cwl_cuda.runner.feed import Feed
from cwl_cuda.runner.ledger import Ledger
from cwl_cuda.runner.needs import Needs
from cwl_cuda.runner.provenance import Provenance
from cwl_cuda.runner.steps import Running, Steps
from cwl_cuda.runner.task import Callback, set_intake
from cwl_cuda.runner.workers import Workers
from cwl_cuda.usage.live import LiveView, Progress, on_terminal

_POLL = 0.05  # seconds between looks at the host while a step waits
_IDLE = 0.25
_BREATH = 0.001  # between bursts of work, for the steps' threads to get their turn
_SLICE = 0.02  # of admitting, before steps get their turn to start
_STRAGGLERS = 1.0  # for steps without a process to notice a stop


class _Interrupted(BaseException):
    """Breaks out of long work, such as an expression or a checksum, on a signal."""


class Dispatcher:
    """Runs one process to its end."""

    def __init__(self, backend: Backend, needs: Needs, ledger: Ledger) -> None:
        self.signal: int | None = None
        self._backend = backend
        self._needs = needs
        self._ledger = ledger
        self._workers: Workers[Running] = Workers()
        self._running: set[Running] = set()
        self._interruptible = False
        self._unparked_at = 0.0
        self._view = LiveView() if _shows_progress() else None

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
                self._backend.stop.set()

        def on_end(outputs: Any, status: str) -> None:
            callback(outputs, status)
            if status != "success":
                on_failure()

        provenance = Provenance(process, job_order, context)
        feed = Feed(provenance, self._backend.parallel, on_failure)
        steps = Steps(self._backend, self._needs, feed, self._ledger, provenance)
        set_intake(context, feed)
        feed.begin(process.job(job_order, on_end, context))
        try:
            with baton.turn():
                self._loop(feed, steps)
        except _Interrupted:
            pass
        finally:
            self._interruptible = False
            self._stop(feed, steps)
        if not self.signal:
            feed.wind_up()

    def _loop(self, feed: Feed, steps: Steps) -> None:
        stop, stuck = self._backend.stop, False
        while not stop.is_set():
            self._interruptible = True
            if self._wants_more(feed, steps):
                feed.advance()
            self._admit(feed, steps)
            self._interruptible = False
            self._start(steps)
            if self._running or steps.waiting or steps.parked or feed.arrivals:
                stuck = False
                self._draw(feed, steps)
                eager = feed.arrivals or self._wants_more(feed, steps)
                polling = steps.waiting or steps.parked or feed.stale
                pause = _BREATH * bool(self._running) if eager else _POLL if polling else _IDLE
                self._collect(steps, pause)
            elif not (feed.stale or feed.deliver_failures()):
                if feed.ended or stuck:
                    if not (feed.ended or self._ledger.failed):
                        logger.error("Workflow cannot make any more progress.")
                    return
                feed.stale = stuck = True

    def _wants_more(self, feed: Feed, steps: Steps) -> bool:
        if self._backend.parallel:
            return feed.is_due(urgent=not (steps.waiting or feed.arrivals))
        # A serial run looks further only while its next step waits for something outside.
        return not self._running and feed.is_due(urgent=True)

    def _admit(self, feed: Feed, steps: Steps) -> None:
        now = time.monotonic()
        if steps.parked and not feed.arrivals and now - self._unparked_at > _POLL:
            self._unparked_at = now
            feed.arrivals.extend(steps.parked)
            steps.parked.clear()
        while feed.arrivals and time.monotonic() < now + _SLICE and not self._backend.stop.is_set():
            steps.admit(feed.arrivals.popleft())

    def _start(self, steps: Steps) -> None:
        for step in self._backend.ready() if steps.waiting else ():
            if not self._backend.stop.is_set() and (running := steps.start(step)):
                self._running.add(running)
                self._workers.submit(running.run)

    def _collect(self, steps: Steps, seconds: float) -> None:
        finished = self._workers.results(seconds)
        self._running.difference_update(finished)
        errors = [running.error for running in finished if running.error]
        for running in finished:
            steps.finish(running)
        if errors and not self.signal:  # as in cwltool, what a job raises ends the run
            if isinstance(errors[0], WorkflowException | SystemExit):
                raise errors[0]
            raise WorkflowException(str(errors[0])) from errors[0]

    def _stop(self, feed: Feed, steps: Steps) -> None:
        if self._view:
            self._view.close()
        if self._running:
            self._backend.stop.set()
        deadline = time.monotonic() + _STRAGGLERS
        while self._running and (
            time.monotonic() < deadline or any(r.launched for r in self._running)
        ):
            for running in self._workers.results(_POLL):
                self._running.discard(running)
                steps.finish(running)
        self._workers.close()
        for task in (
            *(r.task for r in self._running),
            *steps.waiting.values(),
            *steps.parked,
            *feed.arrivals,
        ):
            steps.abandon(task)

    def _draw(self, feed: Feed, steps: Steps) -> None:
        if self._view and self._view.due and (board := self._backend.board()):
            failed = self._ledger.failed
            queued = len(steps.waiting) + len(steps.parked) + len(feed.arrivals)
            done = len(self._ledger.report.steps) - failed
            self._view.draw(Progress(done, failed, len(self._running), queued, board))


def _shows_progress() -> bool:
    """On a terminal, and not under --quiet, which raises the level of cwltool's handler."""
    handlers = logging.getLogger("cwltool").handlers
    on_stderr = (h for h in handlers if getattr(getattr(h, "stream", None), "isatty", bool)())
    return on_terminal() and any(handler.level <= logging.INFO for handler in on_stderr)
