"""The lines in which steps wait, and how often a line's first step may be overtaken."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from cwl_cuda.scheduling.claims import Claim, Tenant
from cwl_cuda.scheduling.order import Rank

T = TypeVar("T")


@dataclass(eq=False)
class QueuedStep(Generic[T]):
    """A step in the queue. Once it has started, this also holds its GPUs and CPUs."""

    item: T
    claim: Claim
    rank: Rank
    turn: int  # its arrival order, from the scheduler's counter
    since: float = math.inf  # the time that orders it among other runs' waiting steps
    waiting: bool = True
    gpus: tuple[int, ...] = ()
    cpus: frozenset[int] = frozenset()
    tenant: Tenant = field(default_factory=Tenant)  # the claim's, or the estimate for its tool
    peak_tenants: int = 1  # the most steps of this run that were on its GPU at once

    @property
    def alone(self) -> bool:
        """Whether no other step has been on its GPUs, as far as is known."""
        return self.peak_tenants == 1 and not self.tenant.share

    def __lt__(self, other: QueuedStep[T]) -> bool:
        return (self.rank, self.turn) < (other.rank, other.turn)


@dataclass(eq=False)
class WaitingLine(Generic[T]):
    """Steps with the same tier and similar claims. The scheduler examines only the first."""

    key: Hashable
    allowance: int
    entries: list[QueuedStep[T]] = field(default_factory=list)  # a heap
    # Later steps that started before the first step because they fitted, and when they did.
    overtakers: list[tuple[QueuedStep[T], int]] = field(default_factory=list)
    outranked: int = 0  # how many higher-tier steps have started ahead of the first step
    # Why the first step could not start in the last scheduling round.
    candidates: tuple[int, ...] = ()  # the claim's candidates, without the avoided GPUs
    wanted: int = 0  # how many GPUs it waits for; 0 if it lacks only cores or RAM
    aside: bool = False  # free GPUs would not be enough, so other runs may take them
    capped: bool = False  # it is blocked by the host's per-user cap
    blocked_externally: bool = False  # it would wait even if this run held nothing

    @property
    def first(self) -> QueuedStep[T]:
        """The step that starts next."""
        return self.entries[0]

    @property
    def claim(self) -> Claim:
        """The claim of the first step."""
        return self.entries[0].claim

    @property
    def promoted(self) -> bool:
        """Whether higher tiers have used up the allowance, so that this line now goes first."""
        return self.outranked >= self.allowance

    @property
    def starving(self) -> bool:
        """Whether the first step has been overtaken as often as is allowed."""
        return self.promoted or len(self.overtakers) >= self.allowance

    @property
    def keeps_gpus(self) -> bool:
        """Whether freed GPUs are kept for it. They are not if something else outside blocks it."""
        return self.starving and not (self.aside and self.blocked_externally)

    def __lt__(self, other: WaitingLine[T]) -> bool:
        if self.promoted != other.promoted:
            return self.promoted
        return self.entries[0] < other.entries[0]

    def push(self, entry: QueuedStep[T]) -> None:
        """Add a step."""
        heapq.heappush(self.entries, entry)
        if self.entries[0] is entry:
            self.overtakers.clear()

    def remove(self, entry: QueuedStep[T]) -> None:
        """Remove a step from any place."""
        if entry is self.first:
            self.pop()
        else:
            entry.waiting = False
            self.entries = sorted(other for other in self.entries if other is not entry)

    def pop(self) -> QueuedStep[T]:
        """Remove the first step. Keep the overtakers that also overtook the next step."""
        entry = heapq.heappop(self.entries)
        entry.waiting, self.outranked = False, 0
        if self.entries and self.overtakers:
            first = self.entries[0]
            self.overtakers = [
                (other, when)
                for other, when in self.overtakers
                if when > first.turn and first < other
            ]
        return entry


def line_key(claim: Claim, rank: Rank) -> Hashable:
    """Return what the steps of a line have in common.

    Their RAM and their GPU memory need only be within a factor of two, so that a scatter whose
    steps all differ makes few lines.
    """
    return rank.tier, _rounded(claim)


@functools.lru_cache(64)
def _rounded(claim: Claim) -> Claim:
    tenant = replace(claim.tenant, vram_mib=claim.tenant.vram_mib.bit_length())
    return replace(claim, ram=claim.ram.bit_length(), tenant=tenant)
