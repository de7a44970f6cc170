"""The errors that users see."""

import difflib
import re
from collections.abc import Collection

_LONG_VALUE = re.compile(r"(?<!\w)'[^'\n]{300,}'|\S{500,}")


class CwlCudaError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""

    def __str__(self) -> str:
        return shorten_values(super().__str__())


def shorten_values(message: str) -> str:
    """Cut the middle out of each very long value that a message quotes."""
    message = _LONG_VALUE.sub(lambda value: f"{value[0][:60]}...{value[0][-20:]}", message)
    lines = message.split("\n")
    return "\n".join(ln if len(ln) < 2000 else f"{ln[:500]} ... {ln[-300:]}" for ln in lines)


def nearest(word: str, known: Collection[str]) -> str | None:
    """Return the known word that `word` may be a misspelling of."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, known: Collection[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them all."""
    match = nearest(word, known)
    return f"Did you mean {match}?" if match else f"Use one of: {', '.join(known)}."
