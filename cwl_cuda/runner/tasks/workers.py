"""Threads for running steps."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Workers(Generic[T]):
    """A pool that grows as needed, and hands results back in the order they come.

    Not ThreadPoolExecutor, which joins its threads at exit: a stop would wait for an image pull.
    Threads are used again because each that evaluates JavaScript starts a Node.js of its own.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], T] | None] = queue.SimpleQueue()
        self._results: deque[T] = deque()
        # Unlocked while there is news. A signal handler cannot safely use a Queue or an Event, and
        # before Python 3.13 SimpleQueue.get can wait for ever if its timeout is short.
        self._news = threading.Lock()
        self._news.acquire()
        self._threads = 0
        self.busy = 0

    def submit(self, work: Callable[[], T]) -> None:
        """Start work, which must not raise."""
        self.busy += 1
        if self.busy > self._threads:
            self._threads += 1
            threading.Thread(target=self._serve, name="step", daemon=True).start()
        self._work.put(work)

    def results(self, seconds: float) -> list[T]:
        """Return what has finished, waiting so long for the first."""
        self._news.acquire(timeout=seconds)
        finished = [self._results.popleft() for _ in range(len(self._results))]
        self.busy -= len(finished)
        return finished

    def wake(self) -> None:
        """Cut the wait short. Safe in a signal handler."""
        with contextlib.suppress(RuntimeError):  # there is news already
            self._news.release()

    def close(self) -> None:
        """End the threads once they are idle."""
        for _ in range(self._threads):
            self._work.put(None)

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            self._results.append(work())
            del work
            self.wake()
