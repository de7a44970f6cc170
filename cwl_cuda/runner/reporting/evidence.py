"""Examining a failed attempt: its output is kept, and read for the cause."""

import logging

from cwl_cuda.backends.step import Outcome
from cwl_cuda.base.causes import OTHER
from cwl_cuda.recovery.diagnosis import SEARCHED, Ending, diagnose, reads_mask_as_numbers
from cwl_cuda.runner.cwl.documents.memory_retry import memory_retry_of
from cwl_cuda.runner.reporting.failure_logs import FailureLogs
from cwl_cuda.runner.tasks.output_tail import (
    Secrets,
    Stream,
    join_streams,
    last_lines,
    read_end,
    shorten,
)
from cwl_cuda.runner.tasks.task import Attempt, Evidence


def examine(attempt: Attempt, logs: FailureLogs, secrets: Secrets) -> Evidence:
    """Return the cause, the reason and the last output of a failed attempt, without secrets."""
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
    cause, line, attempt.proves_fault = diagnose(ending, memory_retry_of(task.tool))
    is_unexplained = cause == OTHER and ending.had_gpus
    attempt.reads_mask_as_numbers = is_unexplained and reads_mask_as_numbers("\n".join(texts))
    reason = outcome.failure or outcome.detail or line or _complaint(attempt)
    has_log = any(streams) or (attempt.is_watched and attempt.exit_code is not None)
    # Captured standard output may be the tool's data, so only the private log gets it.
    messages = texts[1:] if attempt.captured[0] else texts
    return Evidence(
        cause=cause,
        reason=reason and shorten(secrets.hide_in(reason)),
        log=logs.keep(task.name, attempt.step.attempt, join_streams(streams)) if has_log else None,
        last_lines=next(filter(None, map(last_lines, reversed(messages))), []),
    )


def _streams(attempt: Attempt) -> list[Stream]:
    """Return the ends of the standard output and the standard error, captured or not."""
    out, err = (read_end(path) if path else None for path in attempt.captured)
    uncaptured = attempt.tail.stream() if attempt.is_watched else None
    return [stream for stream in (out, uncaptured, err) if stream]


def _complaint(attempt: Attempt) -> str | None:
    """Return cwltool's error message. None if the command failed, since that explains it."""
    if attempt.error:
        return str(attempt.error)
    errors = (r for r in attempt.held_log if r.levelno >= logging.ERROR and r.name == "cwltool")
    if attempt.exit_code or not (record := next(errors, None)):
        return None
    return record.getMessage().partition("\n in {")[0]  # what follows is the outputs' data
