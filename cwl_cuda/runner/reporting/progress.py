"""Telling how far a run is: in the live view on a terminal, and else now and then in the log."""

import logging
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from cwl_cuda.backends.base import Backend
from cwl_cuda.base.log import logger
from cwl_cuda.report.live import LiveView, Progress, on_terminal
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.driver import WorkflowDriver
from cwl_cuda.runner.reporting.reporter import Reporter
from cwl_cuda.runner.tasks.states import TRANSITIONS, State, TaskTable
from cwl_cuda.runner.tasks.task import Task

_FIRST_GAP, _LONGEST_GAP = 2.0, 300.0  # seconds between lines of the log; the gap doubles
_NOT_WAITING = {State.RUNNING, State.UNDECIDED}


class ProgressDisplay:
    """Shows a run's progress: a live footer on a terminal, and occasional log lines elsewhere."""

    def __init__(self, backend: Backend, driver: WorkflowDriver, reporter: Reporter) -> None:
        self._backend = backend
        self._driver = driver
        self._reporter = reporter
        self._view = LiveView() if _has_terminal() else None
        self._gap = _FIRST_GAP
        self._log_at = time.monotonic() + _FIRST_GAP
        self._logged: Progress | None = None

    @property
    def is_live(self) -> bool:
        """Whether it wants to draw several times a second."""
        return self._view is not None

    def update(self, tasks: TaskTable[Task]) -> None:
        """Draw or log, if that is due."""
        if self._view and not self._view.due:
            return
        if self._view and (board := self._backend.board()):
            self._view.draw(replace(self._progress(tasks), gpus=board))
        elif time.monotonic() >= self._log_at:
            progress = self._progress(tasks)
            counts = replace(progress, seconds_left=None, at_least=False)
            several = progress.done + progress.failed + progress.running + progress.waiting > 1
            if several and counts != self._logged:
                logger.info("Steps: %s.", ", ".join(progress.phrases()))
                self._logged, self._gap = counts, min(2 * self._gap, _LONGEST_GAP)
            self._log_at = time.monotonic() + self._gap

    def close(self) -> None:
        """Give the terminal back."""
        if self._view:
            self._view.close()
            self._view = None

    def _progress(self, tasks: TaskTable[Task]) -> Progress:
        running = [task.attempts[-1] for task in tasks[State.RUNNING]]
        states = () if self._backend.ending else TRANSITIONS.keys() - _NOT_WAITING
        waiting = (task for state in states for task in tasks[state])
        reporter, now = self._reporter, time.monotonic()
        to_come: Counter[Hashable] = Counter(task.tool for task in waiting)
        count = to_come.total()
        to_come.update({t: n for t, n in self._driver.expected.items() if isinstance(t, GpuTool)})
        ages = [(attempt.task.tool, now - attempt.began) for attempt in running]
        left = reporter.forecast.time_left(ages, to_come, self._backend.parallel)
        return Progress(
            reporter.finished, reporter.failed, len(running), count, *(left or (None, False))
        )


def _has_terminal() -> bool:
    """On a terminal, and not under --quiet, which raises the level of cwltool's handler."""
    handlers = logging.getLogger("cwltool").handlers
    on_stderr = (h for h in handlers if getattr(getattr(h, "stream", None), "isatty", bool)())
    return on_terminal() and any(handler.level <= logging.INFO for handler in on_stderr)
