"""Drawing tasks out of cwltool's workflow, and handing their results back to it."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cwltool.command_line_tool import ExpressionJob
from cwltool.context import RuntimeContext
from cwltool.process import Process, shortname

from cwl_cuda.runner.cwl import held_log
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.shims.deferred_tool import Callback
from cwl_cuda.runner.cwl.shims.provenance import Provenance
from cwl_cuda.runner.cwl.stages import Stages
from cwl_cuda.runner.tasks.task import Task

# A pass over a waiting scatter costs as much as the scatter is long. While there is other work
# to start, passes that find nothing get this share of a core.
_PASS_SHARE = 0.004


class WorkflowDriver:
    """Advances cwltool's generator of jobs. Only the main thread touches it."""

    def __init__(
        self, stages: Stages, provenance: Provenance, parallel: bool, on_failure: Callable[[], None]
    ) -> None:
        self.arrivals: deque[Task] = deque()
        self.stale = True  # whether it may have more to give
        self.ended = False
        self.stages = stages
        self.expected: Counter[Process] = Counter()  # steps that are sure to come, by their tools
        self._new: list[Task] = []
        self._provenance = provenance
        self._parallel = parallel
        self._on_failure = on_failure
        self._jobs: Iterator[Any] = iter(())
        self._failures: list[tuple[Callback, Any, str]] = []
        self._stopped: list[tuple[Callback, Any, str]] = []
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._rested_at = 0.0

    def begin(self, jobs: Iterator[Any]) -> None:
        """Take the generator."""
        self._jobs = jobs

    def receive_tool(
        self, tool: GpuTool, job_order: Any, callback: Callback, context: RuntimeContext
    ) -> Iterable[Any]:
        """Make a task of a tool and its inputs.

        A scatter starts its pass again from the top after each thing that is yielded to it. So in
        parallel nothing is, and one pass brings in the whole scatter.
        """
        name = stem = context.name or shortname(tool.tool.get("id", "job"))
        while name in self._names:  # cwltool's way counts up from 2 for every job
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._names.add(name)
        task = Task(name, tool, job_order, callback, context)
        self._new.append(task)
        self.expected[tool] = max(0, self.expected[tool] - 1)
        return () if self._parallel else (task,)

    def receive_workflow(self, job: Any) -> Iterable[Any]:
        """Take the start of a workflow."""
        job.run(self._provenance.begin(job))
        plain = (step for step in job.workflow.steps if not step.tool.keys() & {"scatter", "when"})
        self.expected.update(step.embedded_tool for step in plain)
        return ()

    def is_due(self, urgent: bool) -> bool:
        """Tell whether to advance now."""
        return self.stale and (urgent or time.monotonic() >= self._rested_at)

    def advance(self) -> None:
        """Run the workflow until it yields something, or can do nothing more for now."""
        began, cpu = time.monotonic(), time.thread_time()
        try:
            with self._provenance.lock:
                job: Any = next(self._jobs, StopIteration)
                if job is None or job is StopIteration:
                    self.stale, self.ended = False, job is StopIteration
                    wasted = (time.thread_time() - cpu) / (1 + len(self._new))
                    self._rested_at = began + wasted / _PASS_SHARE
                elif not isinstance(job, Task):
                    self._run_here(job)
        finally:
            new, self._new = self._new, []
            self.arrivals.extend(self.stages.arrange(new) if self._parallel else new)

    def _run_here(self, job: Any) -> None:
        if isinstance(job, ExpressionJob) and (callback := job.output_callback):
            job.output_callback = lambda out, status: self.deliver(callback, out, status)
        job.run(self._provenance.begin(job))

    def hurry(self, task: Task, seconds: float) -> None:
        """Advance sooner after a step of this length, if another may have been waiting for it.

        The next step must be in the queue before its predecessor's cores are given to others.
        """
        if self.stages.of(task).feeds:
            self._rested_at -= seconds

    def deliver(self, callback: Callback, outputs: Any, status: str, stopped: bool = False) -> None:
        """Hand a result to the workflow. A failure is held back until all else has run.

        Once it knows of a failure, cwltool's workflow gives up as soon as it has to wait, even
        under --on-error continue.
        """
        self.stale = True
        if status == "success":
            with self._provenance.lock:
                callback(outputs, status)
        else:
            (self._stopped if stopped else self._failures).append((callback, outputs, status))
            self._on_failure()

    def deliver_failures(self) -> bool:
        """Hand over the failures, and tell whether there were any."""
        stopped, self._stopped = self._stopped, []
        failures, self._failures = self._failures, []
        with self._provenance.lock:
            held_log.hold([])  # the workflow would call a stopped step a failed one
            try:
                for callback, outputs, status in stopped:
                    callback(outputs, status)
            finally:
                held_log.hold(None)
            for callback, outputs, status in failures:
                callback(outputs, status)
        self.stale |= bool(stopped or failures)
        return bool(stopped or failures)

    def wind_up(self) -> None:
        """Let a failed workflow give what outputs it has, and run nothing more."""
        self.deliver_failures()
        with self._provenance.lock:
            for job in self._jobs:
                if job is None:
                    break
