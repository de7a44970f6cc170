"""Distinguishes a faulty GPU from steps that would fail on any GPU.

A GPU on which steps fail at once is always free, so it would receive and fail the whole queue.
After a GPU fault, or a streak of three failures with no known cause, the GPU is put on trial: it is
held back while the failed steps, its witnesses, are retried on other GPUs. Their results decide
whether it stays out of use.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

STREAK = 3

G = TypeVar("G", bound=Hashable)  # a GPU
S = TypeVar("S", bound=Hashable)  # a step


@dataclass
class _Trial(Generic[S]):
    awaited: set[S] = field(default_factory=set)
    succeeded: int = 0
    failed: int = 0


class GpuHealth(Generic[G, S]):
    """Tracks the failures on each GPU during one run."""

    def __init__(self) -> None:
        self._streaks: dict[G, list[S]] = defaultdict(list)
        self._trials: dict[G, _Trial[S]] = {}
        self._faulty: set[G] = set()

    @property
    def calm(self) -> bool:
        """Whether no GPU has a streak of failures or is on trial."""
        return not (self._streaks or self._trials)

    @property
    def held_back(self) -> frozenset[G]:
        """The GPUs that are on trial, or faulty."""
        return frozenset({*self._trials, *self._faulty})

    def note_failure(self, step: S, gpus: Iterable[G]) -> list[G]:
        """Count a failure of no known cause, and return the GPUs that it makes suspect."""
        for gpu in gpus:
            self._streaks[gpu].append(step)
        held = self.held_back
        return [gpu for gpu in gpus if gpu in held or len(self._streaks[gpu]) >= STREAK]

    def end_streaks(self, gpus: Iterable[G]) -> list[S]:
        """Reset these GPUs' failure streaks, and return the steps that were in them."""
        return list(dict.fromkeys(step for gpu in gpus for step in self._streaks.pop(gpu, ())))

    def is_counted(self, step: S) -> bool:
        """Return True if the step is in a streak, so a GPU may still be blamed for its failure."""
        return any(step in streak for streak in self._streaks.values())

    def open_trials(self, gpus: Iterable[G], witnesses: Collection[S]) -> None:
        """Hold GPUs back until these steps have run on others."""
        for gpu in gpus:
            if gpu not in self._faulty:
                self._trials.setdefault(gpu, _Trial()).awaited.update(witnesses)

    def testify(
        self, step: S, gpus: Collection[G], succeeded: bool | None
    ) -> Iterator[tuple[G, bool]]:
        """Record a step's result on these GPUs. `succeeded` is None if there will be no result.

        Yield each GPU whose trial ends now, and whether it is faulty. It is faulty if at least one
        witness succeeded on another GPU, and no more witnesses failed than succeeded.
        """
        for gpu, trial in list(self._trials.items()):
            if step not in trial.awaited:
                continue
            trial.awaited.remove(step)
            if succeeded is not None:
                blames_gpu = succeeded and gpu not in gpus
                trial.succeeded += blames_gpu
                trial.failed += not blames_gpu
            if not trial.awaited:
                del self._trials[gpu]
                if faulty := trial.succeeded >= max(trial.failed, 1):
                    self._faulty.add(gpu)
                yield gpu, faulty
