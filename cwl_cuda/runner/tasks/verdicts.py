"""Failures that an exit code of 0 hides."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cwl_cuda.backends.step import Outcome, Step
from cwl_cuda.base.causes import GPU_MEMORY
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.values import MIB
from cwl_cuda.recovery.messages import find_dropped_result, find_lack_of_memory
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.objects import container_of, paths_in
from cwl_cuda.runner.tasks.output_tail import Search, Secrets, read_end, shorten
from cwl_cuda.runner.tasks.task import Attempt

_SEARCHED_FILE = 16 * MIB  # at the end of captured output, which may be a huge data file


def searches_for(step: Step, may_repeat: bool) -> list[Search]:
    """Return the searches for lines that make a step fail, even if it exits with 0."""
    if step.shares_on_estimate and may_repeat:
        return [find_dropped_result, find_lack_of_memory]
    return [find_dropped_result] if step.gpu_count else []


def with_hidden_failure(attempt: Attempt, outcome: Outcome, secrets: Secrets) -> Outcome:
    """Turn a success into a failure, if the step's output shows that its result is incomplete."""
    for search, line in attempt.tail.found.items():
        if search is find_lack_of_memory and not outcome.shared:
            continue  # it had the GPU to itself after all
        files = (read_end(path, _SEARCHED_FILE).data for path in attempt.captured if path)
        if found := line or next(filter(None, map(search, files)), None):
            said = shorten(secrets.hide_in(found))
            failure = f"it exited with {outcome.exit_code}, but had run out of GPU memory: {said}"
            return replace(outcome, failure=failure, cause=GPU_MEMORY)
    return outcome


@as_workflow_errors()
def refuse_cut_off(files: Sequence[str], outputs: Any, opened: set[str]) -> None:
    """Raise if an output is, holds or was read from a file that its writer did not finish."""
    used = paths_in([outputs, [{"class": "File", "location": location} for location in opened]])
    for path in files:
        if container_of(path, used):
            raise CwlCudaError(
                f"the output {os.path.basename(path)} is incomplete: a process that the command "
                "left behind was still writing it, and had to be ended. Make the command wait "
                "for its background processes, or end them."
            )
