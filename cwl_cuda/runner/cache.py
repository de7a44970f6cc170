"""--cachedir, in cwltool's format, but never blocking on a lock and aware of GPUs."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from typing import IO, Any

from cwltool.builder import Builder
from cwltool.command_line_tool import CallbackJob
from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.utils import random_outdir

from cwl_cuda.leases.folder import try_lock
from cwl_cuda.runner.task import Callback, Task
from cwl_cuda.runner.tool import Resources, settled

_STATUS = ".status"


def is_cacheable(task: Task) -> bool:
    """Tell whether the run has a cache, and the tool allows its use."""
    reuse = task.tool.get_requirement("WorkReuse")[0] or {}
    return bool(task.context.cachedir and reuse.get("enableReuse", True))


class CacheEntry:
    """Where a task's result is, or would be, given its number of GPUs."""

    def __init__(self, task: Task, resources: Resources, simulated: bool) -> None:
        self._task = task
        self._status: IO[str] | None = None
        key, self._builder = _plain_key(task, resources)
        if (count := resources.get("cudaDeviceCount")) is not None:
            # Which cards it had is left out. A simulated GPU computes nothing, so it is not one.
            salted = f"{key} {count}{' simulated' if simulated and count else ''}"
            key = hashlib.sha256(salted.encode()).hexdigest()[:32]
        self.folder = os.path.join(str(task.context.cachedir), key)

    def look(self, *, to_write: bool = False) -> bool | None:
        """Tell whether the result is there; None while another run is making it.

        A hit, or a miss `to_write`, stays locked until `close`.
        """
        os.makedirs(os.path.dirname(self.folder), exist_ok=True)
        self._status = status = open(self.folder + _STATUS, "a+", encoding="utf-8")  # noqa: SIM115
        if not try_lock(status.fileno(), fcntl.LOCK_EX if to_write else fcntl.LOCK_SH):
            self.close()
            return None
        status.seek(0)
        if status.read() == "success" and os.path.isdir(self.folder):
            return True
        if to_write:
            status.truncate(0)
            shutil.rmtree(self.folder, ignore_errors=True)
            os.makedirs(self.folder, exist_ok=True)
        else:
            self.close()
        return False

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
        if self._status:
            with self._status:
                self._status.write(status or "")
            self._status = None


def _plain_key(task: Task, resources: Resources) -> tuple[str, Builder]:
    """Return cwltool's key for the task, and the builder it made on the way.

    cwltool has no function for this. Given a cache that cannot be opened, it works out the key
    and fails on the status file, whose name is the key, before it has locked or made anything.
    """
    builders: list[Builder] = []

    def settle(builder: Builder) -> Resources:
        builders.append(builder)
        return resources

    context: RuntimeContext = settled(task.context, settle)
    context.cachedir = os.devnull
    context.name = f"{task.name} (cache key, {resources.get('cudaDeviceCount')})"
    try:
        task.tool.make_job(task.job_order, _ignore, context)
    except NotADirectoryError as error:
        folder, name = os.path.split(error.filename)
        if folder != os.devnull:
            raise
        return name.removesuffix(_STATUS), builders[0]
    raise WorkflowException("This cwltool's cache is not the one that cwl-cuda knows.")


def _ignore(*_: Any) -> None:
    pass
