"""pack: GPUs that talk to each other fastest."""

from collections.abc import Sequence

from cwl_cuda.hardware.machine import Machine
from cwl_cuda.placement.search import Search


def pack(machine: Machine, candidates: Sequence[int], count: int) -> list[int]:
    """Take the best weakest link, then the best sum of links, then the fewest NUMA nodes.

    The weakest link comes first because a collective runs at the pace of its slowest hop.
    Ties go to the set with the least memory, which leaves large cards for the steps that need them.
    Remaining ties go to the set that cuts the least bandwidth from the GPUs left free, which
    keeps well-joined groups whole for later steps.
    """
    search = Search(machine, candidates, count)
    costs = cost_of_taking(machine, search)
    return search.best(lambda total, nodes, cost: (-total, nodes, cost), costs, strongest=True)


def cost_of_taking(machine: Machine, search: Search) -> list[int]:
    """Return a cost for taking each candidate: its memory first, and then its links."""
    # The bandwidth cut off from the free GPUs is the set's total `reach`, minus twice the sum of
    # its internal links. The cost only breaks ties between equal sums, so `reach` is enough.
    reach = [sum(row) for row in search.weights]
    sizes = (machine.gpus[index].memory_mib or 0 for index in search.indices)
    return [size * (sum(reach) + 1) + own for size, own in zip(sizes, reach, strict=True)]
