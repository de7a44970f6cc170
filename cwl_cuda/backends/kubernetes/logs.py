"""Copying a container's output to the step's log while it runs, and before its pod is deleted.

A kubelet begins a new log file every 10 MiB or so, and the API serves only the newest. A stream
that is followed moves on to the new file, but not if the container has ended by then. So the log is
read again after the end, and after each cut. The lines' time stamps show what is new.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from cwl_cuda.backends.kubernetes.api import Api, RefusedError
from cwl_cuda.backends.kubernetes.manifest import CONTAINER
from cwl_cuda.backends.remote.cluster import AwayError
from cwl_cuda.base.background import start_thread

_STATUS_LAG = 5.0  # seconds from the end of a log until the pod shows as ended


class LogCopier:
    """Copies one pod's log, in a thread."""

    def __init__(self, api: Api, pod: str, sink: Callable[[bytes], None], *, is_over: bool) -> None:
        self.over = threading.Event()  # set it when the pod has ended
        self.trouble: str | None = None  # why the last try failed
        self.has_gap = False  # the kubelet began a new file while the stream was cut
        self.heard_at = time.monotonic()
        self._api, self._pod, self._sink = api, pod, sink
        # The last stamp that was copied, and how many bytes have had it. Lines may share a stamp.
        self._stamp, self._copied = b"", 0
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
        was_cut = False
        while not self._closed.is_set():
            was_over = self.over.is_set()
            try:
                self._copy(follow=not was_over, was_cut=was_cut)
                self.trouble = None
            except (AwayError, RefusedError) as error:
                self.trouble = str(error)
                if was_over and isinstance(error, RefusedError):  # the pod has gone
                    return
                was_cut = True
                self._closed.wait(1)
            else:
                if was_over:
                    return
                was_cut = not self.over.wait(_STATUS_LAG)  # the server has ended an idle stream

    def _copy(self, *, follow: bool, was_cut: bool) -> None:
        """Read the newest file from its start, and skip what was copied before."""
        last, to_skip, is_first = self._stamp, self._copied, True
        for pieces in _stamped(self._api.log(self._pod, CONTAINER, follow=follow)):
            if self._closed.is_set():
                return
            self.heard_at, new = time.monotonic(), bytearray()
            for stamp, text in pieces:
                if to_skip and stamp > last:
                    self.has_gap |= is_first and was_cut
                    to_skip = 0
                is_first = False
                if to_skip and stamp == last:
                    text, to_skip = text[to_skip:], max(0, to_skip - len(text))
                if not to_skip:
                    self._copied = len(text) + self._copied * (stamp == self._stamp)
                    self._stamp = stamp
                    new += text
            if new:
                self._sink(bytes(new))
        self.has_gap |= is_first and was_cut and to_skip > 0  # the new file is still empty


def _stamped(chunks: Iterable[bytes]) -> Iterator[list[tuple[bytes, bytes]]]:
    """For each chunk, yield its lines or parts of lines, each with the stamp of its line."""
    stamp, rest = None, b""
    for chunk in chunks:
        *lines, unfinished = (rest + chunk).split(b"\n")
        pieces, rest = [], b""
        for text in filter(None, [*(line + b"\n" for line in lines), unfinished]):
            if stamp is None and b" " not in text and not text.endswith(b"\n"):
                rest = text  # the chunk ends inside a stamp
                break
            if stamp is None:
                stamp, _, text = text.partition(b" ")
            pieces.append((stamp, text))
            stamp = None if text.endswith(b"\n") else stamp
        yield pieces
