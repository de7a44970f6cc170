"""Watching for processes that use a GPU without a lease, and for GPUs that are lost."""

import math
import time
from collections.abc import Collection, Iterable

from cwl_cuda.base.processes import name_of
from cwl_cuda.hardware.machine import Machine
from cwl_cuda.hardware.monitor import Monitor, Reading

_FRESH = 0.25  # seconds for which a reading is used again
_SETTLE = 2.0  # for which memory still in use is put down to the step that has just left


class Outsiders:
    """The latest reading of each GPU from a moment when no lease was on it."""

    def __init__(self, machine: Machine, monitor: Monitor, busy_fraction: float) -> None:
        self.lost: dict[int, str] = {}
        self._machine = machine
        self._monitor = monitor
        self._busy_fraction = busy_fraction
        self._readings: dict[int, Reading] = {}
        self._read_at: dict[int, float] = {}
        self._vacated_at: dict[int, float] = {}

    def vacated(self, gpus: Iterable[int]) -> None:
        """Note that a step has left these GPUs."""
        for gpu in gpus:
            self._vacated_at[gpu] = time.monotonic()
            self._read_at.pop(gpu, None)

    def refresh(self, gpus: Iterable[int]) -> None:
        """Read those of these unleased GPUs whose readings are old."""
        if not self._monitor.available:
            return
        now = time.monotonic()
        due = [
            gpu
            for gpu in gpus
            if now - self._read_at.get(gpu, -math.inf) > _FRESH or self.is_settling(gpu)
        ]
        readings = self._monitor.occupancy([self._machine.gpus[gpu].uuid for gpu in due])
        for gpu in due:
            self._read_at[gpu] = now
            self._readings[gpu] = reading = readings.get(self._machine.gpus[gpu].uuid, Reading())
            if reading.lost:
                self.lost[gpu] = reading.lost

    def is_taken(self, gpu: int) -> bool:
        """Tell whether unleased processes hold too much of the GPU's memory."""
        memory = self._machine.gpus[gpu].memory_mib
        reading = self._readings.get(gpu)
        return bool(memory and reading and reading.compute_mib > memory * self._busy_fraction)

    def is_settling(self, gpu: int) -> bool:
        """Tell whether that may be the memory of a step that has ended."""
        recent = time.monotonic() - self._vacated_at.get(gpu, -math.inf) < _SETTLE
        return recent and self.is_taken(gpu)

    def stray_mib(self, leased: Collection[int]) -> dict[int, int]:
        """Return the memory that others hold, for each GPU that is not idle."""
        return {
            gpu: max(reading.compute_mib, sum(p.memory_mib or 0 for p in reading.processes or ()))
            for gpu, reading in self._readings.items()
            # A large figure on a leased GPU is the lease's own, read before the lease was seen.
            if reading.processes and not (gpu in leased and self.is_taken(gpu))
        }

    def describe(self, gpu: int) -> str:
        """Say who has taken the GPU."""
        reading = self._readings[gpu]
        names = ", ".join(
            f"{name_of(p.pid) or 'a process'} (pid {p.pid})" for p in reading.computing
        )
        return f"{names or 'an outside process'}, with {reading.compute_mib} MiB"
