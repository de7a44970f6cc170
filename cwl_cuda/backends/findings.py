"""What a check of a host or a cluster has found."""

from typing import NamedTuple

OK, NOTE, WARN, FAIL = "ok", "note", "WARN", "FAIL"


class Finding(NamedTuple):
    """One line of `doctor`. FAIL means that no GPU step can run, or not in the given image."""

    level: str
    subject: str
    text: str
