"""The queue of every back end that does not choose GPUs itself: Slurm, `srun` and plugins.

Steps of one shape wait in one line, and only the first of each line is tried. So the cost of a
poll does not grow with the number of steps that wait.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import Generic, TypeVar

from cwl_cuda.scheduling.order import Rank

T = TypeVar("T")


class Shortage(Enum):
    """Why a step cannot start now."""

    GPU_CAP = auto()  # the run holds all the GPUs that it may. Steps without GPUs can go on.
    ROOM = auto()


class StepQueue(Generic[T]):
    """Hands out steps in the order of their ranks. A step that fits may pass one that does not."""

    def __init__(self) -> None:
        self.most_passes = 0  # how often the first step may be passed, so that it cannot starve
        self.gpu_steps = 0  # how many of the waiting steps want GPUs
        self._passes = 0
        self._length = 0
        self._turns = itertools.count()
        self._lines: dict[tuple[Hashable, bool], list[tuple[Rank, int, T]]] = {}  # heaps

    def __len__(self) -> int:
        return self._length

    @property
    def first(self) -> T:
        """The step whose turn it is."""
        return min(line[0] for line in self._lines.values())[2]

    def add(self, step: T, rank: Rank, shape: Hashable, *, wants_gpus: bool) -> None:
        """Queue a step. Steps with the same `shape` need about the same room."""
        line = self._lines.setdefault((shape, wants_gpus), [])
        heapq.heappush(line, (rank, next(self._turns), step))
        self._length += 1
        self.gpu_steps += wants_gpus

    def remove(self, step: T) -> bool:
        """Take a step out of the queue. Return False if it is not there."""
        for key, line in self._lines.items():
            if len(others := [entry for entry in line if entry[2] is not step]) < len(line):
                line[:] = sorted(others)
                self._length -= 1
                self.gpu_steps -= key[1]
                if not line:
                    del self._lines[key]
                return True
        return False

    def take(self, try_to_start: Callable[[T], Shortage | None]) -> T | None:
        """Remove and return the next step for which `try_to_start` reports no shortage."""
        first_lacks = None
        for key in sorted(self._lines, key=lambda key: self._lines[key][0]):
            line, wants_gpus = self._lines[key], key[1]
            is_harmless = first_lacks is Shortage.GPU_CAP and not wants_gpus
            if first_lacks and not is_harmless and self._passes >= self.most_passes:
                continue
            if shortage := try_to_start(line[0][2]):
                first_lacks = first_lacks or shortage
                continue
            self._passes = self._passes + (not is_harmless) if first_lacks else 0
            self._length -= 1
            self.gpu_steps -= wants_gpus
            step = heapq.heappop(line)[2]
            if not line:
                del self._lines[key]
            return step
        return None
