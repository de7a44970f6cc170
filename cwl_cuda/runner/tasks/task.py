"""A task, which is a tool with its inputs, and the attempts to run it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cwltool.context import RuntimeContext

from cwl_cuda.backends.base import Outcome, Step
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.shims.deferred_tool import Callback, Resources
from cwl_cuda.runner.cwl.shims.images import ImageSource
from cwl_cuda.runner.cwl.workspace import Folders
from cwl_cuda.runner.tasks.output_tail import OutputTail


@dataclass(eq=False)
class Task:
    """One result that the workflow waits for.

    Until an attempt starts a task has no folders and no open files, so a huge scatter costs little.
    """

    name: str
    tool: GpuTool
    job_order: Any
    callback: Callback
    context: RuntimeContext
    queued: float = field(default_factory=time.time)
    attempts: list[Attempt] = field(default_factory=list)
    size: float = math.inf  # of its input files, as far as the order of its scatter goes
    image: ImageSource | None = None
    cacheable: bool = False  # whether its result is looked for in the cache, and saved there
    in_place: bool = False  # whether it updates its inputs, so that it cannot be repeated
    problem: str | None = None  # why it could not be run

    @property
    def step(self) -> Step:
        """What the first attempt asked for, which is what the document asks for."""
        return self.attempts[0].step


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What tells of a failed attempt."""

    cause: str
    reason: str | None = None
    log: str | None = None
    last_lines: Sequence[str] = ()


@dataclass(eq=False)
class Attempt:
    """One try of a task, with its grant, its folders and its outcome.

    cwltool's job is made when the GPUs are granted, since its command line may hold their number.
    """

    task: Task
    step: Step  # as the back end has it: the need, and the number of GPUs that it granted
    queued: float
    began: float = 0  # when the back end had it ready, on the monotonic clock
    folders: Folders | None = None
    own_folder: str | None = None  # its output folder, unless that is in the cache
    command_succeeded: bool = False
    job: Any = None
    context: RuntimeContext | None = None  # the job's
    in_backend: bool = False  # whether it has, or may have, a process
    outcome: Outcome | None = None  # how its command ended, and on which GPUs and CPUs
    idle_grant: Outcome | None = None  # the GPUs that it held, if its command never began
    cache_error: Exception | None = None  # why its result could not be saved
    outputs: Any = None
    status: str = "permanentFail"  # cwltool's verdict
    error: BaseException | None = None  # what the job raised
    tail: OutputTail | None = None  # the end of the output that the tool does not capture
    captured: tuple[str | None, str | None] = (None, None)  # the files of that which it does
    held_log: list[logging.LogRecord] = field(default_factory=list)
    evidence: Evidence | None = None
    advice: str | None = None  # a remedy that its output points to
    excused: bool = False  # its failure uses up no retry
    sequel: str | None = None  # how it was repeated; or if it was not, what the user can do

    @property
    def stopped(self) -> bool:
        """Whether it was ended, or kept from starting, because the run is ending."""
        return bool(self.outcome and self.outcome.stopped)

    @property
    def exit_code(self) -> int | None:
        """Its command's, unless the back end never learned one."""
        return self.outcome.exit_code if self.outcome else None

    @property
    def cause(self) -> str | None:
        """Why it failed, once that has been examined."""
        return self.evidence.cause if self.evidence else None

    def receive(self, outputs: Any, status: str) -> None:
        """Keep the job's result for the main thread."""
        self.outputs, self.status = outputs, status


def resources_of(step: Step, count: int) -> Resources:
    """Return what `$(runtime)` holds for a step with so many GPUs."""
    need, fit = step.need, step.fit
    plain = {
        "cores": fit.cores,
        "ram": fit.ram,
        "tmpdirSize": need.tmpdir,
        "outdirSize": need.outdir,
    }
    return plain | {"cudaDeviceCount": count} if need.gpu else plain
