"""Processes that are still writing a step's files when its command has exited.

In `tool > >(gzip > out.gz)`, bash does not wait for gzip. Collecting the outputs at once would
deliver half a file. A daemon that only holds a log open is different: it will never finish.
So the leftover processes are watched, and count as writers for as long as they are active.
"""

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

import psutil

LONGEST_WAIT = 300.0  # seconds
_TO_OPEN = 1.5  # seconds for a process to open a file. A loop may open it anew for each line.
_IDLE = 5.0  # seconds without activity, after which a writer is taken for a daemon
_IDLE_FILTER = 30.0  # the same for a writer that reads a pipe, which is seldom a daemon
_MOST_WATCHED = 1000  # the most files to watch in the step's folder
_BUSY = 0.05  # the fraction of a core that counts as busy; a loop around `sleep` uses less


class LateWriters:
    """Watches a step's leftover processes. Call `are_active` a few times a second."""

    def __init__(self, find_processes: Callable[[], set[int]], folder: str) -> None:
        self.files: set[str] = set()  # those that are open for writing, or have just changed
        self._find_processes = find_processes
        self._folder = os.path.realpath(folder)
        self._active_at = self._second_began = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}  # of each process, when this second began
        self._progress: object = None
        self._versions = self._list()
        self._changed_at: dict[str, float] = {}

    def are_active(self) -> bool:
        """Tell whether a file in the step's folder may still change."""
        processes = []
        for pid in self._find_processes():
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
        now, before, self._versions = time.monotonic(), self._versions, self._list()
        self._changed_at |= {path: now for path, _ in self._versions.items() - before.items()}
        self.files = {path for process in processes for path in self._open_for_writing(process)}
        self.files.update(path for path, then in self._changed_at.items() if now - then < _IDLE)
        filters = [process for process in processes if _reads_a_pipe(process)]
        written = sum(map(_bytes_written, filters))
        progress = [{path: _size_and_time(path) for path in self.files}, written]
        if self._are_busy(processes, now) or (self.files and progress != self._progress):
            self._active_at, self._progress = now, progress
        if self.files and filters:
            patience = _IDLE_FILTER
        else:
            patience = _IDLE if self.files or filters else _TO_OPEN
        return bool(processes) and now - self._active_at < patience

    def _list(self) -> dict[str, tuple[int, int]]:
        paths = (f"{top}/{name}" for top, _, names in os.walk(self._folder) for name in names)
        return {path: _size_and_time(path) for path in itertools.islice(paths, _MOST_WATCHED)}

    def _open_for_writing(self, process: psutil.Process) -> list[str]:
        try:
            files = process.open_files()
        except psutil.Error:
            return []
        written = (file.path for file in files if file.flags & os.O_ACCMODE != os.O_RDONLY)
        return [path for path in written if Path(path).is_relative_to(self._folder)]

    def _are_busy(self, processes: list[psutil.Process], now: float) -> bool:
        """Return True if a file is open and the processes use CPU or disk. Checks once a second."""
        if not self.files or now - self._second_began < 1:
            return False
        before, self._cpu_seconds, self._second_began = self._cpu_seconds, {}, now
        on_disk = False
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                on_disk |= process.status() == psutil.STATUS_DISK_SLEEP
        used = sum(seconds - before.get(pid, 0) for pid, seconds in self._cpu_seconds.items())
        return on_disk or used > _BUSY


def _reads_a_pipe(process: psutil.Process) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(f"/proc/{process.pid}/fd/0").st_mode)
    except OSError:
        return False


def _bytes_written(process: psutil.Process) -> int:
    try:
        return process.io_counters().write_chars
    except psutil.Error:
        return 0


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns
