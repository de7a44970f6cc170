"""Noticing steps that use a GPU without having asked for one."""

import contextlib
import shlex
import threading
from collections.abc import Callable, Iterator

from cwl_cuda.base.background import start_thread
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import Once, plural, printable
from cwl_cuda.hardware.monitor import Monitor
from cwl_cuda.hardware.nvml import Nvml

_INTERVAL = 1.0  # seconds. A run of shorter steps never opens the driver.


def unasked_gpu_warning(name: str, count: int) -> str:
    """Return the warning, with the option that fixes the problem."""
    return printable(
        f"{name} was seen on {plural(count, 'GPU')} that it did not ask for, where it may collide "
        f"with other steps. Give it its own with --for-step {shlex.quote(f'{name}:gpus={count}')}."
    )


class Lookout:
    """A thread that polls the GPUs' processes while steps without a GPU request are running."""

    def __init__(self) -> None:
        self._watched: dict[Callable[[], set[int]], tuple[str, set[str]]] = {}
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._once = Once()

    @contextlib.contextmanager
    def watching(self, name: str, members: Callable[[], set[int]]) -> Iterator[set[str]]:
        """Yield a set that collects the UUIDs of the GPUs that the step's processes use."""
        seen: set[str] = set()
        with self._lock:
            self._watched[members] = name, seen
            if self._thread is None:
                self._thread = start_thread("watch for undeclared GPU use", self._look)
        try:
            yield seen
        finally:
            del self._watched[members]

    def close(self) -> None:
        """End the thread."""
        self._closed.set()

    def _look(self) -> None:
        if self._closed.wait(_INTERVAL):
            return
        try:
            nvml = Nvml()
        except CwlCudaError:
            return
        monitor, uuids = Monitor(False, lambda: nvml), nvml.uuids()
        known: set[tuple[str, int]] = set()
        while True:
            readings = monitor.occupancy(uuids if self._watched else ())
            present = {(u, p.pid) for u, each in readings.items() for p in each.processes or ()}
            if new := present - known:
                self._attribute(new)
            known = present
            if self._closed.wait(_INTERVAL):
                return

    def _attribute(self, processes: set[tuple[str, int]]) -> None:
        for members, (name, seen) in list(self._watched.items()):
            pids = members()
            seen.update(uuid for uuid, pid in processes if pid in pids)
            if seen:
                self._once.say(unasked_gpu_warning(name, len(seen)), name)
