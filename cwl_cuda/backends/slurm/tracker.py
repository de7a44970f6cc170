"""Following all of one run's jobs with one poll, and cancelling them."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from cwl_cuda.backends.slurm import client
from cwl_cuda.backends.slurm.client import ControllerAwayError, Job, JobId
from cwl_cuda.backends.stop import Stop
from cwl_cuda.base import causes
from cwl_cuda.base.background import start_thread
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import Once, logger, printable

PATIENCE = 600.0  # how many seconds to keep trying an unreachable controller
_POLL_MOST = 10.0
_CANCEL_PATIENCE = 20.0
GONE = "GONE"  # Slurm has forgotten the job
ENDINGS = {
    "COMPLETED": "ended",
    "FAILED": "failed",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "was lost in a node failure",
    "BOOT_FAIL": "was lost in a node failure, at boot",
    "PREEMPTED": "was pre-empted",
    "CANCELLED": "was cancelled from outside this run (scancel)",
    "REVOKED": "was revoked",
    GONE: "has left the queue",
}
CAUSES = {
    "TIMEOUT": causes.TIME_LIMIT,
    "DEADLINE": causes.TIME_LIMIT,
    "OUT_OF_MEMORY": causes.HOST_MEMORY,
    "NODE_FAIL": causes.CLUSTER,
    "BOOT_FAIL": causes.CLUSTER,
    "PREEMPTED": causes.CLUSTER,
}
# A job that pends for one of these only waits its turn.
_IN_LINE = ("None", "", "Priority", "Resources", "Cleaning", "Prolog", "SchedDefer")

T = TypeVar("T")


@dataclass(eq=False)
class Tracked:
    """A job of this run."""

    key: JobId
    state: str = "PENDING"
    submitted: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def id(self) -> str:
        """Its id on its cluster."""
        return self.key.id


class Tracker:
    """Tracks the run's jobs.

    Each job's comment starts with `prefix`, so the job can be found even if sbatch's reply is lost.
    """

    def __init__(self, stop: Stop, least_interval: float) -> None:
        self.prefix = f"cwl-cuda:{secrets.token_hex(6)}:"
        self.clusters: set[str | None] = set()  # the clusters that may have this run's jobs
        self._stop = stop
        self._jobs: set[Tracked] = set()
        self._poller: threading.Thread | None = None
        self._interval = self._least_interval = least_interval
        self._once = Once()

    @property
    def live(self) -> int:
        """The number of jobs that have not been seen to end."""
        return len(self._jobs)

    def with_retries(self, ask: Callable[[], T]) -> T:
        """Call `ask`, and retry while the Slurm controller is unreachable."""
        deadline, pause = time.monotonic() + PATIENCE, 0.5
        while True:
            try:
                return ask()
            except ControllerAwayError as error:
                if time.monotonic() > deadline or self._stop.is_set():
                    raise
                self._once.say(f"Slurm does not answer ({error}); trying again.", key="away")
                self._stop.wait(pause)
                pause = min(2 * pause, _POLL_MOST)

    def follow(self, keys: Iterable[JobId]) -> list[Tracked]:
        """Begin to follow jobs."""
        jobs = [Tracked(key) for key in keys]
        self._jobs.update(jobs)
        self.hurry()
        if not self._poller:
            self._poller = start_thread("squeue", self._poll, self._stop.fail)
        return jobs

    def hurry(self) -> None:
        """Poll soon: something is changing."""
        self._interval = self._least_interval

    def forget(self, job: Tracked) -> None:
        """Stop following a job whose result is in."""
        self._jobs.discard(job)

    def cancel(self, job: Tracked) -> bool:
        """Ask Slurm to cancel a job. Return False if it could not be asked."""
        try:
            client.cancel([job.key])
        except CwlCudaError as error:
            logger.debug("Cancelling: %s", error)
            return False
        self.hurry()
        return True

    def cancel_all(self, settle: Callable[[], None]) -> None:
        """Cancel all the run's jobs, and wait until they have ended.

        `settle` waits for any sbatch call in progress, whose jobs are then cancelled too.
        """
        deadline = time.monotonic() + _CANCEL_PATIENCE
        cancelled: set[JobId] = set()
        left = [job.key for job in list(self._jobs)]
        while self.clusters and (patience := deadline - time.monotonic()) > 0:
            try:
                client.cancel([job for job in left if job not in cancelled], patience)
                cancelled.update(left)
                settle()
                left = [job.key for job in self._own_jobs(patience) if job.state not in ENDINGS]
                if not left:
                    return
            except CwlCudaError as error:
                logger.debug("Cancelling: %s", error)
            time.sleep(0.3)
        for cluster in {job.cluster for job in left}:
            ids = [f"-M {cluster}"] * bool(cluster) + [j.id for j in left if j.cluster == cluster]
            logger.warning("These Slurm jobs may be left; end them with: scancel %s", " ".join(ids))

    def _own_jobs(self, seconds: float = 90) -> list[Job]:
        # By id too, since some sites' submit filters overwrite the comment.
        keys = {job.key for job in list(self._jobs)}
        listed = (job for each in list(self.clusters) for job in client.list_jobs(each, seconds))
        return [job for job in listed if job.comment.startswith(self.prefix) or job.key in keys]

    def _poll(self) -> None:
        polled = answered = time.monotonic()
        while not self._stop.wait(min(self._least_interval, 0.25)):
            if not self._jobs:
                answered = time.monotonic()
            if not self._jobs or time.monotonic() - polled < self._interval:
                continue
            asked = time.monotonic()
            self._interval = max(min(self._interval * 1.3, _POLL_MOST), self._least_interval)
            try:
                listed = {job.key: job for job in self._own_jobs()}
                answered = time.monotonic()
            except CwlCudaError as error:
                # Running jobs need no controller, and their results arrive as files.
                if time.monotonic() - answered > PATIENCE:
                    self._once.say(
                        f"Slurm has not answered for {PATIENCE:g} s: {error}", key="long"
                    )
                continue
            finally:
                polled = time.monotonic()
            for job in [job for job in list(self._jobs) if job.submitted < asked]:
                self._update(job, listed.get(job.key))

    def _update(self, job: Tracked, line: Job | None) -> None:
        job.state = line.state if line else GONE
        if line and line.state == "PENDING" and line.reason not in _IN_LINE:
            key = line.reason.partition(",")[0]
            self._once.say(f"Slurm job {job.id} waits: {printable(line.reason)}.", key=key)
        if job.state in ENDINGS:
            self.forget(job)
            job.ended.set()
