"""spread: GPUs that share as little as possible of their path to the host."""

from collections.abc import Sequence

from cwl_cuda.hardware.machine import Machine
from cwl_cuda.placement.search import Search

_SAME_NODE = 10_000  # outweighs any link


def spread(machine: Machine, candidates: Sequence[int], count: int) -> list[int]:
    """Take the most NUMA nodes, then the weakest links, then the set farthest from busy GPUs."""
    search = Search(machine, candidates, count)
    return search.best(
        lambda total, nodes, crowd: (-nodes, total, crowd),
        crowding(machine, search.indices),
        strongest=False,
    )


def crowding(machine: Machine, candidates: Sequence[int]) -> list[int]:
    """Return how close each candidate is to the busy GPUs."""
    gpus = machine.gpus
    busy = set(machine.pool).difference(candidates)
    return [
        sum(machine.bandwidth[a][b] + _SAME_NODE * (gpus[a].domain == gpus[b].domain) for b in busy)
        for a in candidates
    ]
