"""first: no regard for topology."""

from collections.abc import Sequence

from cwl_cuda.hardware.machine import Machine


def first(machine: Machine, candidates: Sequence[int], count: int) -> list[int]:
    """Take the first free GPUs of the pool."""
    return list(candidates[:count])
