"""--cachedir, in cwltool's format, but never blocking on a lock and aware of GPUs."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from io import FileIO

from cwltool.command_line_tool import CallbackJob
from cwltool.utils import random_outdir

from cwl_cuda.backends.base import Step
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.leases.folder import try_lock
from cwl_cuda.request.model import GpuRequest
from cwl_cuda.runner.shims.deferred_tool import STATUS_SUFFIX, Callback, Checksums, Resources
from cwl_cuda.runner.task import Task, resources_of
from cwl_cuda.runner.workspace import remove_tree

_MOVED = "abandoned"  # the status of an entry that lives on in the next numbered folder
_MOST_PROBES = 16  # counts above the least, under which a result is looked for


def is_cacheable(task: Task) -> bool:
    """Tell whether the run has a cache, and the tool allows its use."""
    return bool(task.context.cachedir) and task.tool.allows_reuse


class CacheError(CwlCudaError):
    """The cache cannot be written, which ends the run."""


class CacheEntry:
    """Where a task's result is, or would be, given its number of GPUs.

    A step works in its entry's folder, and may outlive a runner that is killed. So a folder whose
    step has no recorded end is never used again: the entry moves to `2/KEY`, then `3/KEY`, and
    what the old step still writes reaches no result.
    """

    def __init__(
        self, task: Task, resources: Resources, simulated: bool, checksums: Checksums
    ) -> None:
        self._task = task
        self._status: FileIO | None = None
        key, self._builder = task.tool.cache_key(
            task.job_order, task.context, resources, task.name, checksums
        )
        if (count := resources.get("cudaDeviceCount")) is not None:
            # Which cards it had is left out. A simulated GPU computes nothing, so it is not one.
            salted = f"{key} {count}{' simulated' if simulated and count else ''}"
            key = hashlib.sha256(salted.encode()).hexdigest()[:32]
        self.key = key
        self.folder = ""  # once it has been looked for

    def look(self, *, to_write: bool = False) -> bool | None:
        """Tell whether the result is there; None while another run is making it.

        A hit, or a miss `to_write`, stays locked until `close`.
        """
        cachedir = str(self._task.context.cachedir)
        with self._naming_errors():
            for place in itertools.count(1):
                self.folder = os.path.join(cachedir, str(place) if place > 1 else "", self.key)
                status = self._lock(to_write)
                if status is None:
                    return None
                if status == "success" and os.path.isdir(self.folder):
                    return True
                if status != _MOVED and to_write and self._empty(ended=bool(status)):
                    break
                self.close()
                if status != _MOVED and not to_write:
                    break
        return False

    def _empty(self, ended: bool) -> bool:
        """Make the locked entry ready for a step. Where that is not safe, mark it as moved."""
        assert self._status is not None
        if ended:
            remove_tree(self.folder)
        self._status.truncate(0)
        if os.path.exists(self.folder):
            self._status.write(_MOVED.encode())
            remove_tree(self.folder)
            return False
        os.makedirs(self.folder)
        return True

    def _lock(self, to_write: bool) -> str | None:
        """Return the entry's status, or None if another run has it locked."""
        path = self.folder + STATUS_SUFFIX
        if to_write:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        elif not os.path.exists(path):
            return ""
        self._status = file = FileIO(path, "a+" if to_write else "r")
        if not try_lock(file.fileno(), fcntl.LOCK_EX if to_write else fcntl.LOCK_SH):
            self.close()
            return None
        file.seek(0)
        return file.readall().decode(errors="replace")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise CacheError(
                f"{self.folder}: cannot write to the cache: {error.strerror}. Mend that, and run "
                "the same command again: what is cached already is kept."
            ) from error

    def replay(self, callback: Callback) -> CallbackJob:
        """Return the job that collects a hit's outputs."""
        tool, context = self._task.tool, self._task.context
        contained = tool.get_requirement("DockerRequirement")[0] and context.use_container
        self._builder.outdir = (
            (context.docker_outdir or random_outdir()) if contained else self.folder
        )
        job = CallbackJob(tool, callback, self._builder, self.folder)
        job.prov_obj = tool.prov_obj
        return job

    def close(self, status: str | None = None) -> None:
        """Unlock, having recorded how the step that was making the result ended."""
        file, self._status = self._status, None
        if file is not None:
            with self._naming_errors(), file:
                if status:
                    file.write(status.encode())


class Cache:
    """The entries of one run's tasks, and which of those tasks is making each."""

    def __init__(self, simulated: bool) -> None:
        self._simulated = simulated
        self._entries: dict[Task, dict[int, CacheEntry]] = defaultdict(dict)  # by GPU count
        self._checksums: dict[Task, Checksums] = defaultdict(dict)
        self._makers: dict[str, Task] = {}  # by key

    def entry(self, task: Task, count: int) -> CacheEntry:
        """Return the task's entry for so many GPUs."""
        entries = self._entries[task]
        if count not in entries:
            resources = resources_of(task.step, count)
            entries[count] = CacheEntry(task, resources, self._simulated, self._checksums[task])
        return entries[count]

    def find(self, task: Task, obtainable: int) -> tuple[CacheEntry, bool | None]:
        """Look for a result that will do, given how many GPUs the task could have now.

        Return what `CacheEntry.look` does, with the entry. After a miss, the run's identical
        tasks wait for this one.
        """
        busy = False
        for count in _counts(task.step, obtainable):
            entry = self.entry(task, count)
            hit = None if entry.key in self._makers else entry.look()
            if hit:
                return entry, True
            busy |= hit is None
        entry = self.entry(task, obtainable)
        if not busy:
            self._makers[entry.key] = task
        return entry, None if busy else False

    def release(self, task: Task) -> None:
        """Unlock all that the task has locked or reserved."""
        for entry in self._entries.get(task, {}).values():
            entry.close()
            if self._makers.get(entry.key) is task:
                del self._makers[entry.key]

    def forget(self, task: Task) -> None:
        """Let go of a task that has ended."""
        self.release(task)
        self._entries.pop(task, None)
        self._checksums.pop(task, None)


def _counts(step: Step, obtainable: int) -> list[int]:
    """Return the numbers of GPUs with which a result will do, the likeliest first.

    Any in the request's range does, but one made with none only for a step that would get none.
    """
    request = step.need.gpu or GpuRequest(count_min=0, count_max=0)
    low = max(request.count_min, min(obtainable, 1))
    asked = range(min(request.count_max, low + _MOST_PROBES), low - 1, -1)
    possible = range(min(step.fit.count_max, obtainable + _MOST_PROBES), obtainable, -1)
    return list(dict.fromkeys([obtainable, *possible, *asked]))
