"""Where the end of each failed attempt's output is kept: in the run's record, or in --log-dir."""

import os
import re
import tempfile
import threading
import time
from pathlib import Path

from cwl_cuda.base.log import Once
from cwl_cuda.base.values import MIB
from cwl_cuda.report.runs import FAILURES

_ROOM = 100 * MIB  # for one run. After that, each log is short.
_SHORT = 4096


class FailureLogs:
    """One run's folder of logs, made at its first failure and readable by its owner alone."""

    def __init__(self, log_dir: str | None, record: Path | None) -> None:
        self.size = 0  # of those in the record
        self._log_dir, self._record = log_dir and os.path.abspath(log_dir), record
        self._folder: str | None = None
        self._lock = threading.Lock()
        self._once = Once()

    def keep(self, step: str, attempt: int, data: bytes) -> str | None:
        """Write a log, and return its path if that could be done."""
        name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', step)[:100]}.attempt{attempt}."
        data = data if self.size < _ROOM else data[-_SHORT:]
        try:
            if not (folder := self._own_folder()):
                return None
            fd, path = tempfile.mkstemp(".log", name, folder)
            with open(fd, "wb") as file:
                file.write(data)
        except OSError as error:
            self._once.say(
                f"The output of failed steps cannot be kept in {self._log_dir or self._record}: "
                f"{error.strerror}. Name another folder with --log-dir.",
                key="unwritable",
            )
            return None
        self.size += 0 if self._log_dir else len(data)
        return path

    def _own_folder(self) -> str | None:
        with self._lock:
            if self._log_dir and not (self._folder and os.path.isdir(self._folder)):
                os.makedirs(self._log_dir, exist_ok=True)
                stamp = time.strftime("%Y%m%d-%H%M%S-")
                self._folder = tempfile.mkdtemp(prefix=stamp, dir=self._log_dir)
            elif self._record and not self._log_dir:
                os.makedirs(folder := str(self._record / FAILURES), 0o700, exist_ok=True)
                self._folder = folder
            return self._folder
