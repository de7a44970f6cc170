"""Where the output of failed attempts is kept."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

from cwl_cuda.base.files import make_folder, user_state
from cwl_cuda.base.log import Once
from cwl_cuda.leases.folder import try_lock

_RUNS_KEPT = 20
_RUN = re.compile(r"[0-9]{8}-[0-9]{6}-\w+")


class FailureLogs:
    """One run's folder of logs, made at its first failure and readable by its owner alone."""

    def __init__(self, log_dir: str | None) -> None:
        self._parent = os.path.abspath(log_dir or os.path.join(user_state(), "failures"))
        self._prunes = not log_dir
        self._folder: str | None = None
        self._open = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._once = Once()

    def keep(self, step: str, attempt: int, data: bytes) -> str | None:
        """Write a log, and return its path if that could be done."""
        name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', step)[:100]}.attempt{attempt}."
        try:
            fd, path = tempfile.mkstemp(".log", name, self._own_folder())
            with open(fd, "wb") as file:
                file.write(data)
        except OSError as error:
            self._once.say(
                f"The output of failed steps cannot be kept in {self._parent}: {error.strerror}. "
                "Name another folder with --log-dir.",
                key="unwritable",
            )
            return None
        return path

    def close(self) -> None:
        """Let later runs remove the folder, once it is among the oldest."""
        self._open.close()

    def _own_folder(self) -> str:
        with self._lock:
            if not (self._folder and os.path.isdir(self._folder)):
                make_folder(self._parent)
                stamp = time.strftime("%Y%m%d-%H%M%S-")
                self._folder = tempfile.mkdtemp(prefix=stamp, dir=self._parent)
                if self._prunes:
                    _lock_folder(self._folder, self._open)
                    self._prune()
            return self._folder

    def _prune(self) -> None:
        """Remove the oldest runs' logs. A run that is still going holds a lock on its own."""
        with contextlib.suppress(OSError):  # another run may be pruning too
            runs = [path for path in Path(self._parent).iterdir() if _RUN.fullmatch(path.name)]
            for path in sorted(runs, key=lambda path: path.stat().st_mtime_ns)[:-_RUNS_KEPT]:
                with contextlib.ExitStack() as stack:
                    if _lock_folder(str(path), stack):
                        shutil.rmtree(path, ignore_errors=True)


def _lock_folder(path: str, stack: contextlib.ExitStack) -> bool:
    fd = os.open(os.path.join(path, ".lock"), os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, fd)
    return try_lock(fd, fcntl.LOCK_EX)
