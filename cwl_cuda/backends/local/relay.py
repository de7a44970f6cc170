"""Forwards a step's output as it arrives, and gives a copy to a watcher."""

import contextlib
import fcntl
import os
import select
import termios
import threading
import tty
import weakref
from collections.abc import Callable

from cwl_cuda.backends.stop import Stop
from cwl_cuda.base.background import start_thread

_CHUNK = 65536
_CAPACITY = 2**20  # the most that a pipe can hold


class Relay:
    """Copies a step's output to a file descriptor.

    If the target is a terminal, the step gets a pseudo-terminal, so that tools behave as usual. A
    separate thread does the copying, so a slow reader never delays a stop or a time limit. The
    thread starts only when there is output.
    """

    def __init__(self, target: int, watcher: Callable[[bytes], None], stop: Stop) -> None:
        self._watcher, self._stop = watcher, stop
        self._target = os.dup(target)  # a daemon may print after the caller has closed its own
        self._reader, self.writer = _terminal_like(target) if os.isatty(target) else os.pipe()
        for fd in (self._reader, self._target):
            weakref.finalize(self, os.close, fd).atexit = False
        self._thread: threading.Thread | None = None
        self._ended = False
        self._busy = False
        self.copied = 0

    @property
    def awaited(self) -> int | None:
        """The descriptor that becomes readable when `attend` has something to do."""
        return None if self._thread or self._ended else self._reader

    def attend(self) -> None:
        """Begin to copy, if there is output."""
        if self.awaited is not None and self._is_readable(0):
            if chunk := self._read():
                self._begin(chunk)
            else:
                self._ended = True

    def finish(self) -> None:
        """Wait until an ended step's output is copied. Do not wait for a leftover daemon."""
        self.attend()
        if self.awaited is not None:
            self._begin(b"")
        enough = self.copied + _CAPACITY + _CHUNK
        while self._thread and self._thread.is_alive() and self.copied < enough:
            if not (self._is_readable(0) or self._busy):
                break
            self._thread.join(0.02)
            if self._stop.is_set():
                break

    def _begin(self, chunk: bytes) -> None:
        self._busy = True
        self._thread = start_thread("output relay", lambda: self._copy(chunk), self._stop.fail)

    def _copy(self, chunk: bytes) -> None:
        while True:
            self._watcher(chunk)
            self.copied += len(chunk)
            with contextlib.suppress(OSError):  # the log's reader may be gone, and the step goes on
                while chunk:
                    chunk = chunk[os.write(self._target, chunk) :]
            self._busy = False
            self._is_readable(None)
            self._busy = True
            if not (chunk := self._read()):
                return

    def _is_readable(self, milliseconds: int | None) -> bool:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        return bool(poller.poll(milliseconds))

    def _read(self) -> bytes:
        try:
            return os.read(self._reader, _CHUNK)
        except OSError:  # a pseudo-terminal reports end of file as an error
            return b""


def _terminal_like(terminal: int) -> tuple[int, int]:
    """Return both ends of a new raw pseudo-terminal of the same size as `terminal`."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer
