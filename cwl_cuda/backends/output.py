"""Where the output goes that a step's tool does not capture."""

import contextlib
import functools
import os
import subprocess
import sys
from typing import IO, Any

from cwl_cuda.backends.step import Step


def log_descriptor(log: IO[Any] | int | None) -> int:
    """Return the file descriptor for a step's `log_out` or `log_err`.

    Like `subprocess`, this accepts a file, a descriptor or DEVNULL. The default is standard error.
    """
    if log == subprocess.DEVNULL:
        return _null_device()
    if isinstance(log, int) and log >= 0:
        return log
    stream = sys.stderr if log is None or isinstance(log, int) else log
    try:
        return stream.fileno()
    except (OSError, AttributeError, ValueError):  # a notebook's stream is not a file
        return 2


def pass_on_output(step: Step, chunk: bytes) -> None:
    """Log output that another host has sent, in which the step's two streams are merged."""
    if step.watcher:
        step.watcher(chunk)
    target = log_descriptor(step.log_out if step.log_err == subprocess.STDOUT else step.log_err)
    with contextlib.suppress(OSError), open(target, "wb", closefd=False) as raw:
        raw.write(chunk)


@functools.cache
def _null_device() -> int:
    return os.open(os.devnull, os.O_WRONLY)
