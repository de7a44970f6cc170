"""Estimates a run's remaining time from the finished steps of the same tools."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class TimeLeft(NamedTuple):
    """An estimate. It is `partial` if some remaining tools have no finished step yet."""

    seconds: float
    partial: bool


@dataclass
class _Record:
    steps: int = 0
    seconds: float = 0
    uses_gpus: bool = False


class Forecast:
    """Records how long each tool's steps took, and estimates the time left."""

    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = defaultdict(_Record)
        self._widths = {False: 1, True: 1}  # steps at once, by whether they use GPUs

    def add(self, tool: Hashable, seconds: float, uses_gpus: bool) -> None:
        """Record a step that has succeeded."""
        record = self._records[tool]
        record.steps, record.seconds = record.steps + 1, record.seconds + seconds
        record.uses_gpus = uses_gpus

    def time_left(
        self,
        running: Sequence[tuple[Hashable, float]],
        to_come: Mapping[Hashable, int],
        parallel: bool,
    ) -> TimeLeft | None:
        """Return the estimate, given each running step's tool and age, and the steps yet to start.

        It assumes that as many GPU steps, and as many other steps, keep running at once as now.
        """
        pending = [(tool, age, 1) for tool, age in running]
        pending += [(tool, 0.0, count) for tool, count in to_come.items() if count]
        known = [(self._records[t], age, n) for t, age, n in pending if t in self._records]
        if not known:
            return None
        times = []
        for kind in (False, True):
            now = sum(t in self._records and self._records[t].uses_gpus == kind for t, _ in running)
            self._widths[kind] = now or self._widths[kind]
            left = [
                (max(r.seconds / r.steps - age, 0), n) for r, age, n in known if r.uses_gpus == kind
            ]
            work = sum(seconds * count for seconds, count in left)
            times.append(max([work / self._widths[kind], *(seconds for seconds, _ in left)]))
        return TimeLeft(max(times) if parallel else sum(times), len(known) < len(pending))
