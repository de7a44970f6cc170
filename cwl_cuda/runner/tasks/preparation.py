"""Preparing the next step for each GPU before the GPU is free.

A worker makes the attempt's job and stages its files. It then waits at a `Gate` until the back end
has granted the GPUs. This needs a fixed number of GPUs, because the command line may hold it.

Most steps are prepared while they wait in the queue. One whose staging is slow joins the queue only
when it is prepared, so that no GPU is ever held for a copy.
"""

import contextlib
import heapq
import itertools
import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cwl_cuda.backends.base import Backend
from cwl_cuda.base.files import size_of_folder
from cwl_cuda.base.values import MIB
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.stages import total_size
from cwl_cuda.runner.tasks.states import State
from cwl_cuda.runner.tasks.task import Attempt, Task
from cwl_cuda.scheduling.order import Rank

_Line = GpuTool | None  # each tool with slow staging has its own line, and the rest share one


@dataclass(eq=False)
class Gate:
    """Where a prepared attempt waits. `on_arrival` is called, in the worker, when it gets there."""

    on_arrival: Callable[[], None]
    is_granted: bool = False
    staged_bytes: int | None = None  # known once the worker has arrived
    _opened: threading.Event = field(default_factory=threading.Event)

    def wait(self, folder: str | None) -> bool:
        """Wait in the worker. Return False if the attempt is given up."""
        if not self._opened.is_set():
            self.staged_bytes = size_of_folder(folder) if folder else 0
            self.on_arrival()
            self._opened.wait()
        return self.is_granted

    def open(self, *, granted: bool) -> None:
        """Let the worker go on: to run the command, or to clean up."""
        self.is_granted = granted
        self._opened.set()


class Preparations:
    """Chooses the attempts to prepare: the first in rank, about one for each GPU."""

    def __init__(self, backend: Backend) -> None:
        self.gates: dict[Attempt, Gate] = {}  # of those that have begun, and have no grant yet
        self._backend = backend
        self._lines: dict[_Line, list[tuple[Rank, int, Attempt]]] = defaultdict(list)  # heaps
        self._turns = itertools.count()
        self._sizes: dict[GpuTool, int] = {}  # the most that a step of each has staged
        self._pool = 0

    def can_prepare(self, task: Task) -> bool:
        """Tell whether a task can be prepared before its grant."""
        fit, context = task.attempts[-1].step.fit, task.call.context
        if self._backend.remote or not 0 < fit.count_min == fit.count_max:
            return False
        self._pool = self._pool or len(self._backend.gpus())
        # Provenance would record a step that never starts, and a wrong time for one that does.
        return bool(self._pool) and not (context.research_obj or task.tool.may_update_in_place)

    def add(self, task: Task) -> None:
        """Put a PREPARING or a QUEUED task in line."""
        line, attempt = _line_of(task), task.attempts[-1]
        heapq.heappush(self._lines[line], (attempt.step.rank, next(self._turns), attempt))

    def take_due(self, gpus_held: int) -> Iterator[tuple[Attempt, bool]]:
        """Yield each attempt whose turn has come, and whether the disk has room to prepare it.

        A prepared step keeps other runs from making its result. So the usual ones are prepared only
        for the GPUs that this run holds, which it is likely to get next.
        """
        ahead: Counter[_Line] = Counter()
        for attempt in self.gates:
            ahead[_line_of(attempt.task)] += attempt.step.fit.count_max
        for line, waiting in self._lines.items():
            while waiting and ahead[line] < (self._pool if line else gpus_held):
                attempt = heapq.heappop(waiting)[2]
                task = attempt.task
                if task.state in (State.PREPARING, State.QUEUED) and task.attempts[-1] is attempt:
                    ahead[line] += attempt.step.fit.count_max
                    yield attempt, self._has_room(attempt)

    def open_gate(self, attempt: Attempt, *, granted: bool) -> bool:
        """Let a prepared attempt go on. Return False if it was not being prepared."""
        if gate := self.gates.pop(attempt, None):
            self._note_size(attempt, gate)
            gate.open(granted=granted)
        return gate is not None

    def _note_size(self, attempt: Attempt, gate: Gate) -> None:
        if gate.staged_bytes is not None:
            tool = attempt.task.tool
            self._sizes[tool] = max(gate.staged_bytes, self._sizes.get(tool, 0))

    def _has_room(self, attempt: Attempt) -> bool:
        """Tell whether the copies would still leave room for one more step, and its outputs."""
        for each, gate in self.gates.items():
            self._note_size(each, gate)
        copying = [each for each, gate in self.gates.items() if gate.staged_bytes is None]
        needed = sum(map(self._expected_size, [attempt, attempt, *copying]))
        folder = os.path.dirname(attempt.task.call.context.tmp_outdir_prefix)
        with contextlib.suppress(OSError):
            return shutil.disk_usage(folder).free > needed + attempt.step.need.outdir * MIB
        return False

    def _expected_size(self, attempt: Attempt) -> int:
        tool = attempt.task.tool
        inputs = total_size(attempt.task.call.job_order) if tool.stages_writable else 0
        return max(inputs or 0, self._sizes.get(tool, 0))


def _line_of(task: Task) -> _Line:
    return task.tool if task.tool.has_slow_staging else None
