"""Taking turns at reading large inputs, in the order of the steps' ranks.

If all steps read their inputs at once, they would share the disk, and the first step would start
as late as the last.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_READERS = 2  # so that one huge input does not hold up all the others


class ReadingTurns:
    """Lets the few readers with the lowest ranks go on. A thread without a rank never waits."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._numbers = itertools.count()
        self._readers: list[tuple[Any, int]] = []  # sorted
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def ranked(self, rank: Any) -> Iterator[None]:
        """Give this thread a rank for the reading that it does in the block."""
        self._thread.ticket = (rank, next(self._numbers))
        try:
            yield
        finally:
            self._thread.ticket = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[], None]]:
        """Yield a function to call between the pieces of a file. It waits for the thread's turn."""
        if (ticket := getattr(self._thread, "ticket", None)) is None:
            yield lambda: None
            return

        def await_turn() -> None:
            with self._changed:
                self._changed.wait_for(lambda: ticket in self._readers[:_READERS])

        with self._changed:
            self._readers = sorted([*self._readers, ticket])
        try:
            yield await_turn
        finally:
            with self._changed:
                self._readers.remove(ticket)
                self._changed.notify_all()
