"""Which image a name stands for on this host. Finding out never pulls or builds one."""

import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Hashable
from datetime import datetime
from typing import NamedTuple

from cwl_cuda.backends.local.engine_facts import ask
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.runner.cwl.shims.images import ImageSource
from cwl_cuda.runner.results.contents import Contents


class LocalImage(NamedTuple):
    """An image that this host has."""

    id: str
    date: float  # when it was built, or last given its name


class ImageIds:
    """Remembers the engine's answers. Any thread may call it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._known: dict[Hashable, LocalImage | None] = {}
        self._asking: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def of(self, source: ImageSource | None) -> LocalImage | None:
        """Return the image, if this host has it."""
        if source is None:
            return None
        with self._asking[source.key]:
            return self._known[source.key] if source.key in self._known else self.ask(source)

    def ask(self, source: ImageSource) -> LocalImage | None:
        """Ask the engine again."""
        image = self._known[source.key] = self._inspect(source)
        return image

    def forget(self, source: ImageSource) -> None:
        """Ask again next time, because the image has just been fetched."""
        self._known.pop(source.key, None)

    def _inspect(self, source: ImageSource) -> LocalImage | None:
        if source.never_here:
            return None
        try:
            if source.engine == "apptainer":
                path = source.find_file()
                return LocalImage(self._contents.of(path).digest, os.path.getmtime(path))
            (facts,) = json.loads(ask(source.engine, "image", "inspect", "--", source.name))
            dates = (facts.get("Created"), (facts.get("Metadata") or {}).get("LastTagTime"))
            date = max(map(_seconds, filter(None, dates)), default=0)
            return LocalImage(facts["Id"].removeprefix("sha256:"), date)
        except (CwlCudaError, OSError, ValueError):
            return None


def _seconds(date: str) -> float:
    """Read a date as Go writes it. Python 3.10 reads neither its nanoseconds nor its Z."""
    fraction = re.search(r"\.[0-9]+|$", date)
    assert fraction
    whole = date.replace(fraction[0], "", 1).replace("Z", "+00:00")
    return datetime.fromisoformat(whole).timestamp() + float(fraction[0] or 0)
