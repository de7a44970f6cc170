"""Finding the cause of a failed attempt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cwl_cuda.base.causes import HOST_MEMORY, OTHER, PHRASES, TEMPORARY
from cwl_cuda.recovery.messages import read_cause

SEARCHED = 64 * 1024  # bytes at the end of each stream: room for a traceback after the message
KILLED = (-9, 137)  # exit codes after SIGKILL, from a process and from a shell or an engine


@dataclass(frozen=True)
class MemoryRetry:
    """The settings of the hint arv:OutOfMemoryRetry."""

    multiplier: float = 2
    pattern: str = r"bad_alloc|out ?of ?memory|memory ?error"


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What is known of a failed attempt."""

    exit_code: int | None = None
    temporary: bool = False  # the code is one of the tool's temporaryFailCodes
    reported: str | None = None  # the cause, if the engine, the cluster or the driver gave one
    had_gpus: bool = False
    streams: Sequence[str] = ()  # the ends of its standard output and error, in that order


class Diagnosis(NamedTuple):
    """A cause, and the line of output that gives it, if one does."""

    cause: str
    line: str | None = None


def diagnose(ending: Ending, hint: MemoryRetry | None = None) -> Diagnosis:
    """Return the cause. The back end's report takes precedence over the program's output."""
    if ending.reported in PHRASES:
        return Diagnosis(ending.reported)
    output = "\n".join(ending.streams)
    from_output = Diagnosis(*(ending.had_gpus and read_cause(output)) or (OTHER, None))
    if from_output.cause != OTHER:
        return from_output
    if hint and (match := re.search(hint.pattern, output, re.IGNORECASE | re.MULTILINE)):
        start = output.rfind("\n", 0, match.start()) + 1
        return Diagnosis(HOST_MEMORY, output[start:].partition("\n")[0])
    if hint and ending.exit_code in KILLED:
        return Diagnosis(HOST_MEMORY)
    return Diagnosis(TEMPORARY) if ending.temporary else from_output


_NOT_A_NUMBER = re.compile(
    r"(?:invalid literal for int|NumberFormatException|strconv\.|invalid digit|not a valid integer)"
    r".{0,60}\b(?:GPU|MIG)-"
)


def advice_for(output: str) -> str | None:
    """Return advice for a known failure that a retry would not fix, or None."""
    if _NOT_A_NUMBER.search(output):
        return "It reads CUDA_VISIBLE_DEVICES as numbers. Add --gpu-ids index."
    return None
