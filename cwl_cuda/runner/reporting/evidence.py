"""Examining a failed attempt: its output is kept, and read for the cause."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cwltool.errors import WorkflowException

from cwl_cuda.backends.base import Outcome, Step
from cwl_cuda.base.causes import GPU_MEMORY, OTHER
from cwl_cuda.base.values import MIB
from cwl_cuda.recovery.diagnosis import SEARCHED, Ending, advice_for, diagnose
from cwl_cuda.recovery.messages import find_dropped_result, find_lack_of_memory
from cwl_cuda.runner.cwl.documents.memory_retry import memory_retry_of
from cwl_cuda.runner.cwl.objects import container_of, paths_in
from cwl_cuda.runner.reporting.failure_logs import FailureLogs
from cwl_cuda.runner.tasks.output_tail import (
    Search,
    Secrets,
    Stream,
    join_streams,
    last_lines,
    read_end,
)
from cwl_cuda.runner.tasks.task import Attempt, Evidence

_LONGEST_REASON = 500
_SEARCHED_FILE = 16 * MIB  # at the end of captured output, which may be a huge data file


def examine(attempt: Attempt, logs: FailureLogs, secrets: Secrets) -> Evidence:
    """Return what tells of an attempt's failure, with no secret in it."""
    task, outcome = attempt.task, attempt.outcome or Outcome()
    streams = [secrets.hide(stream) for stream in _streams(attempt)] if attempt.outcome else []
    texts = [data[-SEARCHED:].decode(errors="replace") for data in streams]
    ending = Ending(
        exit_code=attempt.exit_code,
        temporary=attempt.status == "temporaryFail",
        reported=outcome.cause,
        had_gpus=attempt.step.gpu_count > 0,
        streams=texts,
    )
    cause, line = diagnose(ending, memory_retry_of(task.tool))
    attempt.advice = advice_for("\n".join(texts)) if cause == OTHER else None
    reason = outcome.failure or outcome.detail or line or _complaint(attempt)
    has_log = any(streams) or (attempt.tail and attempt.exit_code is not None)
    # Captured standard output may be the tool's data, so only the private log gets it.
    messages = texts[1:] if attempt.captured[0] else texts
    return Evidence(
        cause=cause,
        reason=reason and shorten(secrets.hide_in(reason)),
        log=logs.keep(task.name, attempt.step.attempt, join_streams(streams)) if has_log else None,
        last_lines=next(filter(None, map(last_lines, reversed(messages))), []),
    )


def searches_for(step: Step, may_repeat: bool) -> list[Search]:
    """Return the searches for lines that make a step fail, even if it exits with 0."""
    if step.shares_on_estimate and may_repeat:
        return [find_dropped_result, find_lack_of_memory]
    return [find_dropped_result] if step.gpu_count else []


def with_hidden_failure(attempt: Attempt, outcome: Outcome, secrets: Secrets) -> Outcome:
    """Turn a success into a failure, if the step's output shows that its result is incomplete."""
    for search, line in attempt.tail.found.items() if attempt.tail else ():
        if search is find_lack_of_memory and not outcome.shared:
            continue  # it had the GPU to itself after all
        files = (read_end(path, _SEARCHED_FILE).data for path in attempt.captured if path)
        if found := line or next(filter(None, map(search, files)), None):
            said = shorten(secrets.hide_in(found))
            failure = f"it exited with {outcome.exit_code}, but had run out of GPU memory: {said}"
            return replace(outcome, failure=failure, cause=GPU_MEMORY)
    return outcome


def refuse_cut_off(files: Sequence[str], outputs: Any, opened: set[str]) -> None:
    """Raise if an output is, holds or was read from a file that its writer did not finish."""
    used = paths_in([outputs, [{"class": "File", "location": location} for location in opened]])
    for path in files:
        if container_of(path, used):
            raise WorkflowException(
                f"the output {os.path.basename(path)} is incomplete: a process that the command "
                "left behind was still writing it, and had to be ended. Make the command wait "
                "for its background processes, or end them."
            )


def shorten(reason: str) -> str:
    """Return a message as one line of bounded length."""
    line = " ".join(reason.split())
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."


def _streams(attempt: Attempt) -> list[Stream]:
    """Return the ends of the standard output and the standard error, captured or not."""
    out, err = (read_end(path) if path else None for path in attempt.captured)
    uncaptured = attempt.tail and attempt.tail.stream()
    return [stream for stream in (out, uncaptured, err) if stream]


def _complaint(attempt: Attempt) -> str | None:
    """Return cwltool's own reason, unless it only follows from a failed command."""
    if attempt.error:
        return str(attempt.error)
    errors = (r for r in attempt.held_log if r.levelno >= logging.ERROR and r.name == "cwltool")
    if attempt.exit_code or not (record := next(errors, None)):
        return None
    return record.getMessage().partition("\n in {")[0]  # what follows is the outputs' data
