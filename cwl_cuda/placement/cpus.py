"""Which CPUs and memory nodes go with a set of GPUs."""

from collections.abc import Iterator, Sequence

from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.hardware.machine import Machine

_FAR = 1000


def choose_cpus(
    machine: Machine,
    indices: Sequence[int],
    binding: str,
    cores: int,
    taken: frozenset[int] = frozenset(),
) -> frozenset[int] | None:
    """Return a step's CPUs. Empty means unpinned. None means it must wait for `exclusive` cores."""
    if binding == "none" or why_unpinned(machine, indices):
        return frozenset()
    if binding == "exclusive":
        return _exclusive(machine, indices, cores, taken)
    cpus = _local(machine, indices)
    for group in _cpus_by_distance(machine, indices):
        if len(cpus) >= cores:
            break
        cpus |= group
    return cpus


def why_unpinned(machine: Machine, indices: Sequence[int]) -> str | None:
    """Return the reason why these GPUs have no CPUs to bind to, or None."""
    if _local(machine, indices):
        return None
    near = frozenset().union(*(machine.gpus[index].cpus for index in indices))
    if not near:
        return "the CPUs next to the GPUs are not known"
    return (
        f"the CPUs next to the GPUs ({format_cpus(near)}) are outside this run's own "
        f"({format_cpus(machine.cpus)})"
    )


def memory_nodes(machine: Machine, indices: Sequence[int], cpus: frozenset[int]) -> frozenset[int]:
    """Return the NUMA nodes that `strict` memory binding allows a step on these CPUs."""
    layout = machine.layout
    homes = {node for node, members in layout.nodes.items() if members & cpus}
    if layout.memory_nodes is None:  # a described machine
        named = (machine.gpus[index].numa_node for index in indices)
        return frozenset(homes or (node for node in named if node is not None and cpus))
    usable = sorted(node for node in layout.memory_nodes if layout.nodes.get(node))
    if not (homes and usable):
        return frozenset()
    # Binding to a node without memory would silently mean all nodes, so take its nearest.
    nearest = {
        min(usable, key=lambda n: (n != home, _distance(machine, home, n))) for home in homes
    }
    # On GH200 and POWER a GPU's own memory is a node without CPUs, which CUDA needs.
    return frozenset(nearest | layout.memory_nodes.difference(usable))


def _local(machine: Machine, indices: Sequence[int]) -> frozenset[int]:
    return machine.cpus & frozenset().union(*(machine.gpus[index].cpus for index in indices))


def _distance(machine: Machine, first: int, second: int) -> int:
    return machine.layout.distances.get(first, {}).get(second, _FAR + abs(first - second))


def _cpus_by_distance(machine: Machine, indices: Sequence[int]) -> Iterator[frozenset[int]]:
    """Yield the allowed CPUs node by node, nearest to the GPUs first."""
    nodes = machine.layout.nodes
    local = _local(machine, indices)
    homes = [node for node, members in nodes.items() if members & local]
    for node in sorted(
        nodes, key=lambda n: min((_distance(machine, h, n) for h in homes), default=n)
    ):
        # A machine file may divide a host more finely than sysfs does.
        yield from (gpu.cpus & machine.cpus for gpu in machine.gpus if gpu.cpus <= nodes[node])
        yield nodes[node] & machine.cpus
    for gpu in sorted(machine.gpus, key=lambda gpu: -machine.bandwidth[indices[0]][gpu.index]):
        yield gpu.cpus & machine.cpus
    yield machine.cpus


def _exclusive(
    machine: Machine, indices: Sequence[int], wanted: int, taken: frozenset[int]
) -> frozenset[int] | None:
    def cores_of(cpus: frozenset[int]) -> list[frozenset[int]]:
        cores = (machine.layout.siblings.get(cpu, frozenset([cpu])) for cpu in sorted(cpus))
        return list(dict.fromkeys(core & machine.cpus for core in cores))

    wanted = min(max(wanted, 1), len(cores_of(machine.cpus)))
    # Take cores from each GPU's node in turn, so that each GPU has some next to it.
    groups = dict.fromkeys(machine.gpus[index].cpus & machine.cpus for index in indices)
    free_by_group = [[core for core in cores_of(group) if not core & taken] for group in groups]
    interleaved = sorted(
        ((turn, core) for group_cores in free_by_group for turn, core in enumerate(group_cores)),
        key=lambda x: x[0],
    )
    chosen = dict.fromkeys(core for _, core in interleaved)
    # Use farther nodes only if the local ones are too small. If they are only busy, wait.
    reach = _local(machine, indices)
    for group in _cpus_by_distance(machine, indices):
        if len(cores_of(reach)) >= wanted:
            break
        reach |= group
        chosen.update(dict.fromkeys(core for core in cores_of(group) if not core & taken))
    return frozenset().union(*list(chosen)[:wanted]) if len(chosen) >= wanted else None
