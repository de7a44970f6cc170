"""What all the steps of one run share of its --cachedir. `lookup` is one step's use of it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from cwl_cuda.backends.base import Backend
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import Once
from cwl_cuda.runner.results.adoption import LeftJobs
from cwl_cuda.runner.results.checksums import Checksums
from cwl_cuda.runner.results.contents import Contents
from cwl_cuda.runner.results.handouts import Handouts
from cwl_cuda.runner.results.image_ids import ImageIds
from cwl_cuda.runner.results.keying import KeyMaker
from cwl_cuda.runner.results.notes import Notes
from cwl_cuda.runner.results.store import Store, has_old_entries

_GRACE = 0.5  # seconds for which reading goes on after a stop, so that a finished step is saved


class CacheError(CwlCudaError):
    """The cache cannot be written, which ends the run."""


class Cache:
    """One run's cache. Any thread may use it."""

    def __init__(self, cachedir: str, backend: Backend, handouts: Handouts) -> None:
        self.store = Store(cachedir)
        self.old_root = os.path.abspath(cachedir) if has_old_entries(cachedir) else None
        self.checksums = Checksums(self._notes("checksums.v1"), self._is_stopping)
        self.last_results = self._notes("steps.v1")  # by each step's name
        self.contents = Contents(self.checksums, self.store.holds)
        self.keys = KeyMaker(
            backend.settings, self.contents, remote=backend.remote, setup=backend.container_setup
        )
        self.images = ImageIds(self.contents)
        self.handouts = handouts
        self.left_jobs = LeftJobs(self.store, self.contents, backend)
        self.once = Once()
        self.makers: dict[str, object] = {}  # which step of this run will make each key's result
        self._stop = backend.stop
        self._main_thread = threading.current_thread()
        self._stopped_at: float | None = None

    def is_reserved(self, key: str) -> bool:
        """Tell whether a step of this run is going to make this key's result."""
        return key in self.makers

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into a CacheError."""
        try:
            yield
        except (OSError, CwlCudaError) as error:
            cause: Any = error.__cause__ or error
            raise CacheError(
                f"{self.store.root}/: cannot write to the cache: {cause.strerror}. Fix that, and "
                "run the same command again: what is cached already is kept."
            ) from error

    def close(self) -> None:
        """End the run, once its outputs are delivered. Its entries may now be pruned."""
        self.store.close()

    def _notes(self, name: str) -> Notes:
        store = self.store
        return Notes([area / name for area in store.areas()], lambda: store.own_area() / name)

    def _is_stopping(self) -> bool:
        """Tell whether a worker should give up reading. The main thread reads for delivery."""
        if not self._stop.is_set() or threading.current_thread() is self._main_thread:
            return False
        self._stopped_at = self._stopped_at or time.monotonic()
        return time.monotonic() - self._stopped_at > _GRACE
