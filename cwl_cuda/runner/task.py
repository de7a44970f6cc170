"""A tool with its inputs, which has not been made into a cwltool job yet."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from cwltool.context import RuntimeContext

from cwl_cuda.backends.base import Outcome, Step

if TYPE_CHECKING:
    from cwl_cuda.runner.cache import CacheEntry
    from cwl_cuda.runner.tool import GpuTool

Callback = Callable[[Any, str], None]


@dataclass(eq=False)
class Task:
    """The job is made when its GPUs are granted, since its command line may hold their number.

    Until then a task has no folders and no open files, so a huge scatter costs little.
    """

    tool: GpuTool
    job_order: Any
    callback: Callback
    context: RuntimeContext
    name: str = ""
    queued: float = field(default_factory=time.time)
    step: Step | None = None
    outcome: Outcome | None = None
    cache: dict[int, CacheEntry] = field(default_factory=dict)  # by GPU count


class Intake(Protocol):
    """The executor, as a tool sees it. What these return is yielded to cwltool's workflow."""

    def accept(self, task: Task) -> Iterable[Any]:
        """Take a task."""

    def accept_workflow(self, job: Any) -> Iterable[Any]:
        """Take the job that marks a workflow's start."""


_INTAKE = "cwl_cuda_intake"


def set_intake(context: RuntimeContext, intake: Intake) -> None:
    """Put the executor where every copy of the context has it."""
    setattr(context, _INTAKE, intake)


def intake_of(context: RuntimeContext) -> Intake | None:
    """Return the executor of a context."""
    return getattr(context, _INTAKE, None)
