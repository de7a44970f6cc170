"""--for-step's `parallel=N`: the most of some steps that may be under way at once."""

import heapq
import itertools
from collections import defaultdict

from cwl_cuda.runner.tasks.states import State
from cwl_cuda.runner.tasks.task import Task
from cwl_cuda.scheduling.order import Rank


class Throttle:
    """Gives out the places. The tools that one glob matches share them."""

    def __init__(self) -> None:
        self._holders: dict[str, set[Task]] = defaultdict(set)
        self._waiting: dict[str, list[tuple[Rank, int, Task]]] = defaultdict(list)  # heaps
        self._turns = itertools.count()

    def enter(self, task: Task) -> bool:
        """Give a task a place and return True, or else put it in line for one."""
        if not (limit := task.tool.parallel_limit):
            return True
        glob, most = limit
        if task in self._holders[glob] or len(self._holders[glob]) < most:
            self._holders[glob].add(task)
            return True
        heapq.heappush(self._waiting[glob], (task.attempts[-1].step.rank, next(self._turns), task))
        return False

    def leave(self, task: Task) -> Task | None:
        """Free a task's place, if it has one. Return the task that gets it."""
        limit = task.tool.parallel_limit
        if not (limit and task in self._holders[limit[0]]):
            return None
        self._holders[limit[0]].remove(task)
        while waiting := self._waiting[limit[0]]:
            if (following := heapq.heappop(waiting)[2]).state is State.THROTTLED:
                self._holders[limit[0]].add(following)
                return following
        return None
