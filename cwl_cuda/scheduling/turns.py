"""How priorities and the per-user cap order the runs on one host."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cwl_cuda.leases.records import HEAD_START, Record


def as_seen_by(priority: int, waits: Sequence[Record], now: float) -> list[Record]:
    """Return other runs' waits, in the order in which a run of this priority sees them.

    Each priority level counts as HEAD_START seconds of waiting, so a long wait makes up for a low
    priority. Waits that this moves into the future are dropped. Freed GPUs are reserved at once for
    a wait of a higher priority.
    """
    if all(wait.priority == priority for wait in waits):
        return list(waits)
    moved = (
        replace(
            wait,
            since=wait.since - (wait.priority - priority) * HEAD_START,
            insists=wait.insists or (wait.priority > priority and not wait.blocked),
        )
        for wait in waits
    )
    return sorted((wait for wait in moved if wait.since <= now), key=lambda wait: wait.since)


def under_user_cap(
    cap: int | None, uid: int, leases: Sequence[Record], waits: Sequence[Record], since: float
) -> tuple[float, frozenset[int]]:
    """Return how many GPUs the per-user cap leaves to this run, and the GPUs of the user's others.

    Room is also set aside for the user's runs that the cap has blocked since before `since`.
    """
    if cap is None:
        return math.inf, frozenset()
    own = (lease.gpus for lease in leases if lease.uid == uid and not lease.drained)
    held = frozenset[int]().union(*own)
    owed = sum(
        wait.count for wait in waits if wait.uid == uid and wait.capped and wait.since < since
    )
    return max(cap - len(held) - owed, 0), held
