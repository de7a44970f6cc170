"""What the back ends that run steps on Slurm's nodes have in common."""

import abc
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cwl_cuda.backends.base import Backend, Grant, Outcome, Step, log_descriptor, use_once
from cwl_cuda.backends.slurm import jobspec, spool, stepfile
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import read_text
from cwl_cuda.base.log import Once, logger, printable
from cwl_cuda.base.settings import Settings
from cwl_cuda.launch.command import Command
from cwl_cuda.placement.choose import load_policy
from cwl_cuda.request.model import Need

_LAST_LINES = 5
# A stand-in for Apptainer on hosts that lack it. cwltool checks the version before it looks for a
# local image, so the stand-in answers --version.
_NO_APPTAINER = """#!/bin/sh
[ "$1" != --version ] || exec echo apptainer version 1.3.0
echo "Apptainer is not on `hostname`. Pull the image on a node, and name its file." >&2; exit 127
"""


class RemoteBackend(Backend):
    """Hands each step to a node through a folder, where the local back end runs it."""

    remote = True

    def __init__(self, settings: Settings, *, parallel: bool = False, max_cores: int = 0) -> None:
        load_policy(settings.gpu_policy)
        self._prologue = settings.slurm_prologue and os.path.abspath(settings.slurm_prologue)
        if self._prologue:
            _check_prologue(self._prologue)
        super().__init__(settings, parallel=parallel, max_cores=max_cores)
        self._folder = ""
        self._path: str | None = None  # PATH, before it was added to
        self._not_run: set[Step] = set()
        self._once = Once()

    def open(self, folders: Sequence[str]) -> None:
        """Prepare this host, which may lack programs that the nodes have."""
        self._folder = folders[0]
        if self.settings.steps_per_gpu == "auto":
            logger.warning(
                "Slurm gives each step its own GPUs, so --steps-per-gpu auto does nothing."
            )
        if not shutil.which("singularity"):
            self._path = os.environ.get("PATH", os.defpath)
            stub = Path(tempfile.mkdtemp(prefix="bin-", dir=self._folder), "singularity")
            stub.write_text(_NO_APPTAINER)
            stub.chmod(0o755)
            os.environ["PATH"] = f"{self._path}{os.pathsep}{stub.parent}"  # last, so a node's wins

    def ready(self) -> list[Step]:
        """Return the steps that start now."""
        steps = super().ready()
        self._not_run.update(steps)
        return steps

    def run(self, step: Step, command: Command) -> Outcome:
        """Have a node run the step, and wait for its outcome."""
        use_once(self._not_run, step)
        folder = tempfile.mkdtemp(prefix="slurm-", dir=self._folder)
        try:
            reader = spool.SpoolReader(folder)

            def relay() -> None:
                self._relay_log(folder)
                _relay_output(step, reader)

            outcome = self._run_from(folder, step, command, relay)
            relay()
            return outcome
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @abc.abstractmethod
    def _run_from(
        self, folder: str, step: Step, command: Command, relay: Callable[[], None]
    ) -> Outcome:
        """Run the step through this folder, calling `relay` now and then."""

    def release(self, step: Step) -> None:
        """Make room for another step."""
        self._not_run.discard(step)
        super().release(step)

    def close(self) -> None:
        """End the run."""
        if self._path is not None:
            os.environ["PATH"] = self._path
        super().close()

    def _script(self, folders: Sequence[str]) -> str:
        return jobspec.batch_script(folders, self._prologue)

    def _write_step(
        self, folder: str, step: Step, need: Need, command: Command, **more: Any
    ) -> None:
        """Write the step file, with the settings for the node to use."""
        options = self.settings.given() | more | ({"gpu_ids": "index"} if step.by_index else {})
        for name in ("machine", "simulate", "gpu_config"):
            if options.get(name) and (name != "simulate" or os.path.exists(options[name])):
                options[name] = os.path.abspath(options[name])
        gpu = need.gpu and replace(need.gpu, count_min=step.gpu_count, count_max=step.gpu_count)
        content = stepfile.StepFile(
            step.name, replace(need, gpu=gpu), command, options, step.tool, step.workflow
        )
        stepfile.write_step(folder, content)

    def _prologue_failure(self, folder: str) -> Outcome | None:
        if not (self._prologue and stepfile.PROLOGUE_FAILED in os.listdir(folder)):
            return None
        printed = b"".join(spool.SpoolReader(folder).read()).decode(errors="replace")
        last_lines = printable(" | ".join(printed.strip().splitlines()[-_LAST_LINES:]))
        return Outcome(
            failure=f"the prologue {self._prologue} failed: {last_lines or 'it printed nothing'}"
        )

    def _relay_log(self, folder: str) -> None:
        """Pass on the node's messages."""
        with contextlib.suppress(OSError, ValueError):
            for line in Path(folder, stepfile.LOG).read_text("utf-8").splitlines():
                level, message = json.loads(line)
                self._once.say(message, level=level)


def _check_prologue(path: str) -> None:
    """Reject Windows line endings and a byte order mark, which bash would silently misread."""
    if read_text(path, "Slurm prologue").encode() != Path(path).read_bytes():
        raise CwlCudaError(
            f"{path}: the Slurm prologue has Windows line endings or a byte order mark, which bash "
            "takes for part of its commands. Save it without them, or run dos2unix on it."
        )


def unreported_outcome(folder: str, **ending: Any) -> Outcome:
    """Build the outcome of a step that reported none. Include its grant if it had started."""
    grant = stepfile.read_record(folder, Grant)
    return grant.ended_at(time.time(), **ending) if grant else Outcome(**ending)


def _relay_output(step: Step, reader: spool.SpoolReader) -> None:
    """Pass on what the tool has printed, and not captured, since the last look."""
    for chunk in reader.read():
        if step.watcher:
            step.watcher(chunk)
        target = log_descriptor(step.log_out if step.log_err == subprocess.STDOUT else step.log_err)
        with contextlib.suppress(OSError), open(target, "wb", closefd=False) as raw:
            raw.write(chunk)
