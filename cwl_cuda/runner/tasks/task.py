"""A task, which is one step of the run, and the attempts to run it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from logging import LogRecord
from typing import Any, Protocol

from cwl_cuda.backends.step import Outcome, Step
from cwl_cuda.runner.cwl.call import ToolCall
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.results.lookup import Lookup
from cwl_cuda.runner.results.reuse import Hit
from cwl_cuda.runner.tasks.output_tail import OutputTail
from cwl_cuda.runner.tasks.states import State


@dataclass(eq=False)
class Task:
    """A call of a tool, and how far it has come.

    Until an attempt starts, a task has no folders or open files. So a huge scatter costs little.
    """

    call: ToolCall
    state: State = State.NEW
    queued: float = field(default_factory=time.time)
    attempts: list[Attempt] = field(default_factory=list)
    lookup: Lookup | None = None  # its way into the cache, if it has one
    wake_at: float = 0  # when a PAUSED or DUPLICATE task goes on, on the monotonic clock
    problem: str | None = None  # why it could not be run

    @property
    def name(self) -> str:
        """Its name in the log and the report."""
        return self.call.name

    @property
    def tool(self) -> GpuTool:
        """Its tool, which all the tasks of a scatter share."""
        return self.call.tool

    @property
    def step(self) -> Step:
        """What the first attempt asked for, which is what the document asks for."""
        return self.attempts[0].step

    @property
    def is_cached(self) -> bool:
        """Whether a result of this task is, or will be, in the cache."""
        return bool(self.lookup and self.lookup.is_cacheable)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of why an attempt failed."""

    cause: str
    reason: str | None = None
    log: str | None = None
    last_lines: Sequence[str] = ()


@dataclass(eq=False)
class Attempt:
    """One try of a task. While it runs, its worker thread fills it in."""

    task: Task
    step: Step  # as the back end has it: the need, and the number of GPUs that it was given
    queued: float
    began: float = 0  # when the back end had it ready, on the monotonic clock
    in_backend: bool = False  # whether it has, or may have, a process
    in_place: bool = False  # whether it updates its inputs, so that it cannot be repeated
    folder: str | None = None  # its output folder
    folder_is_cached: bool = False
    is_watched: bool = False  # whether the output that the tool does not capture goes to `tail`
    tail: OutputTail = field(default_factory=OutputTail)
    captured: tuple[str | None, str | None] = (None, None)  # the files for stdout and stderr
    outcome: Outcome | None = None  # how its command ended, and on which GPUs and CPUs
    own_cache_mib: int = 0  # what it put into ~/.cache
    command_succeeded: bool = False
    hit: Hit | None = None  # a result that appeared in the cache, so that nothing was run
    outputs: Any = None
    status: str = "permanentFail"  # cwltool's verdict
    error: BaseException | None = None  # what the job raised
    cache_error: Exception | None = None  # why its result could not be saved
    held_log: list[LogRecord] = field(default_factory=list)
    evidence: Evidence | None = None
    proves_fault: bool = False  # whether a "gpu-fault" is certain
    reads_mask_as_numbers: bool = False  # whether that is why it failed
    excused: bool = False  # whether its failure uses up no retry
    sequel: str | None = None  # how it was retried; or if it was not, what the user can do
    released: float | None = None  # when it gave its grant back

    @property
    def stopped(self) -> bool:
        """Whether it was ended, or kept from starting, by a stop of the run or a cancel."""
        return bool(self.outcome and self.outcome.stopped)

    @property
    def exit_code(self) -> int | None:
        """Its command's exit code, if the back end learned one."""
        return self.outcome.exit_code if self.outcome else None

    @property
    def cause(self) -> str | None:
        """Why it failed, once that has been examined."""
        return self.evidence.cause if self.evidence else None

    def receive(self, outputs: Any, status: str) -> None:
        """Keep the job's result for the main thread."""
        self.outputs, self.status = outputs, status


class Observer(Protocol):
    """What records and shows the tasks' progress. `reporting` provides it."""

    def task_added(self, task: Task) -> None:
        """Take note of a new task."""

    def logging(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Keep an attempt's output while the block lasts. Called in the attempt's thread."""

    def examine(self, attempt: Attempt) -> Evidence:
        """Keep a failed attempt's output, and return its cause. Called in the attempt's thread."""

    def attempt_failed(self, attempt: Attempt) -> None:
        """Take note of a failed attempt, before it is known whether the task is retried."""

    def task_ended(self, task: Task, status: str, outputs: Any) -> None:
        """Take note of a task that has reached a final state."""
