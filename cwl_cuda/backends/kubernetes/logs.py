"""Copying a container's output to the step's log while it runs, and before its pod is deleted."""

import threading
from collections.abc import Callable

from cwl_cuda.backends.kubernetes.api import Api, RefusedError
from cwl_cuda.backends.kubernetes.manifest import CONTAINER
from cwl_cuda.backends.remote.cluster import AwayError
from cwl_cuda.base.background import start_thread

_HEAD = 4096  # bytes by which a log is recognised
_STATUS_LAG = 5.0  # seconds from the end of a log until the pod shows as ended


class LogCopier:
    """Copies one pod's log, in a thread."""

    def __init__(self, api: Api, pod: str, sink: Callable[[bytes], None], *, is_over: bool) -> None:
        self.over = threading.Event()  # set it when the pod has ended
        self.trouble: str | None = None  # why the last try failed
        self._api, self._pod, self._sink = api, pod, sink
        self._head, self._copied = b"", 0
        self._closed = threading.Event()
        if is_over:
            self.over.set()
        self._thread = start_thread("copy of a pod's log", self._run)

    def wait(self, seconds: float) -> bool:
        """Wait for the end of the log. Return True once it has come."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        """Copy nothing more."""
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            was_over = self.over.is_set()
            try:
                self._copy(follow=not was_over)
                self.trouble = None
            except (AwayError, RefusedError) as error:
                self.trouble = str(error)
                if was_over and isinstance(error, RefusedError):  # the pod has gone
                    return
                self._closed.wait(1)
            else:
                if was_over or self.over.wait(_STATUS_LAG):  # else the server ended an idle stream
                    return

    def _copy(self, *, follow: bool) -> None:
        """Read the log from its start, and skip what was copied before.

        If it starts differently now, the kubelet has begun a new file, and nothing is skipped.
        """
        position = 0
        for chunk in self._api.log(self._pod, CONTAINER, follow=follow):
            if self._closed.is_set():
                return
            known = self._head[position : position + len(chunk)]
            if not chunk.startswith(known):
                self._head, self._copied = self._head[:position], position
            if position <= len(self._head):
                self._head += chunk[len(self._head) - position : _HEAD - position]
            if new := chunk[max(0, self._copied - position) :]:
                self._sink(new)
            position += len(chunk)
            self._copied = max(self._copied, position)
