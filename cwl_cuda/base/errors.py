"""The errors that users see."""

import difflib
from collections.abc import Iterable


class CwlCudaError(Exception):
    """A problem that the user can mend. The message gives the place, the cause and the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them all."""
    by_lower = {name.lower(): name for name in known}
    for match in difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7):
        return f"Did you mean {by_lower[match]}?"
    return f"Use one of: {', '.join(by_lower.values())}."
