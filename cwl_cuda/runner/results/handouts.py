"""Giving each step of a run its own path to its result, even if identical steps share one.

cwltool tells files apart by their locations. If two inputs of a later step had one location, a
writable copy of one would take the place of both, and that step would compute something else.
"""

import os
import shutil
import tempfile
import threading


class Handouts:
    """The cached results that one run has used. Any thread may call it."""

    def __init__(self, prefix: str, *, copies: bool) -> None:
        self.copies = copies  # because some step updates its inputs in place
        self._prefix = prefix
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def path_to(self, folder: str) -> str:
        """Return the folder itself the first time, and a new link to it after that; or a copy."""
        with self._lock:
            is_first = folder not in self._taken
            self._taken.add(folder)
        if is_first and not self.copies:
            return folder
        parent, stem = os.path.split(self._prefix)
        path = os.path.join(tempfile.mkdtemp(prefix=stem, dir=parent), os.path.basename(folder))
        if self.copies:
            shutil.copytree(folder, path, symlinks=True)
        else:
            os.symlink(folder, path)
        return path
