"""Parsers for single values. Each takes text, and raises ValueError with the remedy."""

import math
import re
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from cwl_cuda.base.errors import nearest

MIB = 2**20

# Numbers in stored records. The bounds keep sums and drawings finite when a file is damaged.
Figure = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
Count = Annotated[int, msgspec.Meta(ge=-(10**15), le=10**15)]


class Version(NamedTuple):
    """A CUDA version or a compute capability. 12.10 is above 12.9."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def version(text: str) -> Version:
    """Read a CUDA version. A third part is ignored."""
    match = re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,4})(?:\.[0-9]+)?)?", text.strip())
    if not match:
        raise ValueError(f'{text!r} is not a CUDA version. Write major.minor, such as "12.4".')
    return Version(int(match[1]), int(match[2] or 0))


def capability(text: str) -> Version:
    """Read a compute capability."""
    match = re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]{1,2}))?", text.strip())
    if not match:
        architecture = re.fullmatch(r"(?:sm|compute)_?([0-9]{1,2})([0-9])[af]?", text.strip())
        example = f"{architecture[1]}.{architecture[2]}" if architecture else "8.0"
        raise ValueError(
            f'{text!r} is not a compute capability. Write major.minor, such as "{example}".'
        )
    return Version(int(match[1]), int(match[2] or 0))


def number(low: float = 0, high: float = math.inf) -> Callable[[str], float]:
    """Return a parser of finite numbers from low to high."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            raise ValueError(f"{text!r} is not a number {_span(low, high)}.")
        return value

    return parse


def whole(low: int = 0, high: float = math.inf) -> Callable[[str], int]:
    """Return a parser of whole numbers from low to high."""

    def parse(text: str) -> int:
        match = re.fullmatch(r"([+-]?[0-9]{1,18})(?:\.0*)?", text.strip())
        if not match or not low <= int(match[1]) <= high:
            raise ValueError(f"{text!r} is not a whole number {_span(low, high)}.")
        return int(match[1])

    return parse


def whole_or_auto(text: str) -> int | str:
    """Read "auto", or a whole number from 1."""
    try:
        return "auto" if text.strip().lower() == "auto" else whole(1)(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither auto nor a whole number of 1 or more.") from None


def _span(low: float, high: float) -> str:
    return f"of {low} or more" if high == math.inf else f"from {low} to {high}"


def mebibytes(text: str) -> int:
    """Read a size: MiB, or a number with a unit. GB is 10^9 bytes, and G and GiB are 2^30."""
    match = re.fullmatch(
        r"([0-9]{1,12}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b|i)?)?", text.strip().lower()
    )
    if not match:
        raise ValueError(f"{text!r} is not a size. Write MiB, or such as 16GiB.")
    power = "kmgt".index(match[2] or "m") + 1
    return math.ceil(float(match[1]) * math.pow(1000 if match[3] == "b" else 1024, power) / MIB)


def seconds(text: str) -> int:
    """Read a length of time: seconds, or such as 90m, 2h, 1h30m and 7d."""
    units = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
    part = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(min|[smhdw]|$)"
    words = text.strip().lower()
    if not re.fullmatch(f"(?:{part} ?)+", words):
        raise ValueError(f"{text!r} is not a time. Write seconds, or such as 90m, 2h or 7d.")
    return math.ceil(sum(float(count) * units[unit] for count, unit in re.findall(part, words)))


def slurm_seconds(text: str) -> int | None:
    """Read a time as Slurm writes it, where a bare number is minutes; or such as 2h."""
    if text.strip().lower() in ("infinite", "unlimited", "n/a"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text.strip())
    if not match:
        return seconds(text)
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def flag(text: str) -> bool:
    """Read true or false, as YAML files and environment variables spell them."""
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{text!r} is neither true nor false.")
    return word in ("true", "yes", "on", "1")


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser of these words, in any case."""

    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            guess = f" Did you mean {near}?" if (near := nearest(text, choices)) else ""
            raise ValueError(f"{text!r} is not known.{guess} Use one of: {', '.join(choices)}.")
        return text.strip().lower()

    return parse


cpu_binding = one_of("near", "exclusive", "none")
memory_binding = one_of("none", "strict")
