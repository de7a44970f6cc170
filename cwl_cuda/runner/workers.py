"""Threads for running steps."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from cwl_cuda.base import baton

T = TypeVar("T")

_GATHER = 0.02  # seconds. Results that come faster are handed over together, which costs less.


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
        self._submitted: list[Callable[[], T]] = []
        self._threads = 0
        self._collected_at = 0.0
        self._wants_all = False  # so only the last result is news
        self.busy = 0

    def submit(self, work: Callable[[], T]) -> None:
        """Take work, which must not raise. It starts once the caller waits for results."""
        self.busy += 1
        if self.busy > self._threads:
            self._threads += 1
            threading.Thread(target=self._serve, name="step", daemon=True).start()
        self._submitted.append(work)

    def results(self, seconds: float) -> list[T]:
        """Return what has finished, waiting so long for the first."""
        with baton.resting():
            for work in self._submitted:  # a thread woken sooner would only wait for its turn
                self._work.put(work)
            self._submitted.clear()
            if not self._news.acquire(timeout=seconds):
                return []
            self._wait_for_the_rest(self._collected_at + _GATHER - time.monotonic())
        self._collected_at = time.monotonic()
        self._news.acquire(blocking=False)  # what has come meanwhile is handed over now
        finished = [self._results.popleft() for _ in range(len(self._results))]
        self.busy -= len(finished)
        return finished

    def _wait_for_the_rest(self, seconds: float) -> None:
        self._wants_all = True
        if seconds > 0 and len(self._results) < self.busy:
            self._news.acquire(timeout=seconds)
        self._wants_all = False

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
            if not self._wants_all or len(self._results) >= self.busy:
                self.wake()
