"""Cancels the jobs of a killed run, before a new run with the same --cachedir submits its own.

Each run keeps a locked file in the cache. The file's name gives the prefix of the jobs' comments,
and its lines list their clusters. A file that is not locked belongs to a dead run.
"""

import contextlib
import fcntl
import functools
import json
import os
from pathlib import Path
from typing import IO

from cwl_cuda.backends.slurm import client
from cwl_cuda.backends.slurm.tracker import ENDINGS, Tracker
from cwl_cuda.backends.stop import Stop
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import try_lock
from cwl_cuda.base.log import logger, plural

_SUFFIX = ".slurm-run"
_NAMED = 10


class RunFile:
    """The file that identifies this run's jobs. Without a cache, no file is written."""

    def __init__(self, cachedir: str | None, prefix: str) -> None:
        name = f"{os.geteuid()}.{prefix.split(':')[1]}{_SUFFIX}"
        self._path = Path(cachedir, name) if cachedir else None
        self._file: IO[str] | None = None
        self._clusters: set[str | None] = set()

    def note(self, cluster: str | None) -> None:
        """Record, before the first job goes there, that the run uses a cluster."""
        if self._path is None or cluster in self._clusters:
            return
        try:
            if self._file is None:
                self._file = self._path.open("a", encoding="utf-8")
                fcntl.flock(self._file, fcntl.LOCK_EX)
            print(json.dumps(cluster), file=self._file, flush=True)
        except OSError as error:
            raise CwlCudaError(
                f"{self._path}: cannot write to the cache: {error.strerror}."
            ) from error
        self._clusters.add(cluster)

    def close(self, *, keep: bool) -> None:
        """Remove the file, unless jobs may be left."""
        if self._file and self._path:
            if not keep:
                self._path.unlink(missing_ok=True)
            self._file.close()


def cancel_leftovers(cachedir: str, tracker: Tracker, stop: Stop) -> None:
    """Cancel the jobs of this user's dead runs, and wait until they are gone."""
    for path in Path(cachedir).glob(f"{os.geteuid()}.*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError), path.open("r+", encoding="utf-8") as file:
            # An empty file is still being created by a live run.
            if try_lock(file.fileno(), fcntl.LOCK_EX) and (lines := file.readlines()):
                prefix = f"cwl-cuda:{path.name.split('.')[1]}:"
                for line in (line for line in lines if line.endswith("\n")):
                    _cancel(prefix, json.loads(line), tracker, stop)
                if not stop.is_set():
                    path.unlink()


def _cancel(prefix: str, cluster: str | None, tracker: Tracker, stop: Stop) -> None:
    cancelled: set[client.JobId] = set()
    while not stop.is_set():
        listed = tracker.with_retries(lambda: client.list_jobs(cluster))
        left = [j.key for j in listed if j.comment.startswith(prefix) and j.state not in ENDINGS]
        if not left:
            return
        if fresh := [job for job in left if job not in cancelled]:
            ids = " ".join(job.id for job in fresh[:_NAMED]) + " ..." * (len(fresh) > _NAMED)
            logger.warning(
                "An earlier run with this --cachedir left %s. They are cancelled, and their steps "
                "run again: %s",
                plural(len(fresh), "Slurm job"),
                ids,
            )
            tracker.with_retries(functools.partial(client.cancel, fresh))
            cancelled.update(fresh)
        stop.wait(1)
