"""The errors that users see."""

import difflib
from collections.abc import Collection


class CwlCudaError(Exception):
    """A problem that the user can mend. The message gives the place, the cause and the remedy."""


def nearest(word: str, known: Collection[str]) -> str | None:
    """Return the known word that this one may be a slip for."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, known: Collection[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them all."""
    match = nearest(word, known)
    return f"Did you mean {match}?" if match else f"Use one of: {', '.join(known)}."
