"""Deciding whether a GPU is to blame for the steps that fail on it.

A GPU on which steps fail at once is always free, so it would take and fail the whole queue. But
most failures are not the card's. So:

- Only proof makes a GPU *sick*. It then stays out of use.
- A message that is worth another GPU, or three failures in a row, make it *suspect*. It is held
  back for a minute, and then gets one step. The time doubles with each failure, and a success
  clears it.
- Failures that come together on half the pool or more, and on at least three GPUs, are an *outage*
  or a broken tool. They blame no GPU, and new steps pause briefly.

This module only keeps the score. It reads no clock, and the caller says what time it is.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar

STREAK = 3
FIRST_HOLD = 60.0  # seconds
TOGETHER = 10.0  # seconds between failures that come together, or the step's run time if longer
PAUSES = (2.0, 4.0, 8.0)  # seconds. After these, it is a broken tool, and nothing is gained.
_FEWEST_IN_OUTAGE = 3

G = TypeVar("G", bound=Hashable)


class Sign(IntEnum):
    """How much a failure says about its GPU."""

    NONE = 0  # its cause is unknown
    HINT = 1  # its message is worth another GPU
    MESSAGE = 2  # only hardware causes its message
    DRIVER = 3  # NVML reports a fault


@dataclass
class _Score:
    """A GPU's failures since its last success."""

    streak: int = 0
    failed_at: float = -math.inf
    holds: int = 0  # how often it has been held back
    held_until: float = -math.inf
    is_probing: bool = False  # it is running its one step
    proof: Sign = Sign.NONE


@dataclass
class Blame(Generic[G]):
    """The score of one run's GPUs."""

    paused_until: float = -math.inf
    _scores: dict[G, _Score] = field(default_factory=dict)
    _succeeded_at: float = -math.inf
    _pauses: int = 0  # in the present outage; 0 if there is none

    @property
    def sick(self) -> list[G]:
        """The GPUs against which there is proof."""
        return [gpu for gpu, score in self._scores.items() if score.proof]

    def held_back(self, now: float) -> frozenset[G]:
        """Return the GPUs that steps should avoid now."""
        scores = self._scores.items()
        return frozenset(g for g, s in scores if s.proof or s.is_probing or now < s.held_until)

    def is_open_case(self, gpu: G) -> bool:
        """Tell whether the GPU has failed, and its next steps will show whether it is to blame."""
        score = self._scores.get(gpu)
        return bool(score and score.streak and not (score.holds or score.proof or self._pauses))

    def started(self, gpus: Collection[G]) -> None:
        """Take note of a step that starts. A suspect GPU gets no other until it has ended."""
        for score in (self._scores[gpu] for gpu in gpus if gpu in self._scores):
            score.is_probing = score.holds > 0

    def ended(self, gpus: Collection[G]) -> None:
        """Take note of a step whose end says nothing of its GPUs, such as a cancelled one."""
        for score in (self._scores[gpu] for gpu in gpus if gpu in self._scores):
            score.is_probing = False

    def worked(self, gpus: Collection[G], now: float) -> list[G]:
        """Take note of GPUs that did their work. Return those that were suspect."""
        self._succeeded_at, self._pauses = now, 0
        cleared = [g for g in gpus if g in self._scores and self._scores[g].proof < Sign.DRIVER]
        return [gpu for gpu in cleared if self._scores.pop(gpu).holds]

    def failed(
        self, gpus: Collection[G], sign: Sign, now: float, seconds: float, pool: int
    ) -> list[G]:
        """Take note of a failure after so many `seconds`. Return the GPUs that it is blamed on."""
        if sign is Sign.MESSAGE and len(gpus) > 1:  # it does not say which one
            sign = Sign.HINT
        scores = {gpu: self._scores.setdefault(gpu, _Score()) for gpu in gpus}
        for score in scores.values():
            score.streak, score.failed_at, score.is_probing = score.streak + 1, now, False
        if sign < Sign.DRIVER and self._is_outage(gpus, now, seconds, pool):
            self._begin_outage(now)
            return []
        blamed = [g for g, s in scores.items() if sign or s.holds or s.proof or s.streak >= STREAK]
        for score in (scores[gpu] for gpu in blamed):
            score.proof = max(score.proof, sign if sign >= Sign.MESSAGE else Sign.NONE)
            if now >= score.held_until:  # steps that failed together count once
                score.held_until = now + FIRST_HOLD * 2 ** min(score.holds, 20)
                score.holds += 1
        return blamed

    def _is_outage(self, gpus: Collection[G], now: float, seconds: float, pool: int) -> bool:
        since = max(now - max(TOGETHER, seconds), self._succeeded_at)
        failing = {gpu for gpu, score in self._scores.items() if score.failed_at >= since}
        is_wide = len(failing) >= max(_FEWEST_IN_OUTAGE, pool / 2)
        return self._pauses > 0 or (is_wide and failing != set(gpus))  # one step is not "together"

    def _begin_outage(self, now: float) -> None:
        """Forget the suspicions since the last success. Older ones were not due to the outage."""
        for gpu, score in list(self._scores.items()):
            is_old = score.holds > 1 or score.failed_at < self._succeeded_at
            if score.proof < Sign.DRIVER and not is_old:
                del self._scores[gpu]
        if now >= self.paused_until and self._pauses < len(PAUSES):
            self.paused_until = now + PAUSES[self._pauses]
            self._pauses += 1
