"""A machine: its GPUs, the links between them, and its CPUs."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from cwl_cuda.base.links import bandwidth
from cwl_cuda.base.values import Version

MAX_GPUS = 256
BARE_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
DEAD = "GPU-dead-"  # prefix of the placeholder UUID of a GPU that does not report its own


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU, or a MIG instance of one. What is not known is None or empty."""

    index: int
    uuid: str
    name: str | None = None
    compute_capability: Version | None = None
    memory_mib: int | None = None
    bus_id: str | None = None
    numa_node: int | None = None
    cpus: frozenset[int] = frozenset()
    parent: int | None = None  # for a MIG instance, the index of its GPU
    former_id: str | None = None  # its name for older drivers, MIG-GPU-<uuid>/gi/ci
    gpu_instance: int | None = None  # the id of the MIG GPU instance whose memory it uses
    host_index: int | None = None  # its index on the host, if a device cgroup renumbers the GPUs
    unified_memory: bool = False  # its memory is the host's RAM
    excluded: str | None = None  # why steps may not use it

    @property
    def has_bare_uuid(self) -> bool:
        """Whether its UUID lacks the usual `GPU-`, as a Jetson's does."""
        return bool(BARE_UUID.fullmatch(self.uuid))

    @property
    def label(self) -> str:
        """The GPU as messages name it."""
        return f"GPU {self.index} ({', '.join(filter(None, (self.uuid, self.name)))})"

    @property
    def domain(self) -> Hashable:
        """A key that is equal for GPUs on one NUMA node. Old drivers report only the CPUs."""
        return self.cpus if self.numa_node is None else self.numa_node


@dataclass(frozen=True, kw_only=True)
class CpuLayout:
    """The CPUs and the memory nodes, as far as they are known."""

    nodes: Mapping[int, frozenset[int]] = field(default_factory=dict)
    distances: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    memory_nodes: frozenset[int] | None = None  # nodes with memory that the runner may use
    siblings: Mapping[int, frozenset[int]] = field(default_factory=dict)
    allowed: frozenset[int] | None = None  # the runner's own CPUs
    restricted: bool = False  # whether `allowed` is fewer than the host's CPUs


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A host's hardware. The GPUs are in nvidia-smi's order, followed by any MIG instances."""

    gpus: tuple[Gpu, ...] = ()
    links: tuple[tuple[str, ...], ...] | None = None  # between whole GPUs
    cuda_version: Version | None = None
    driver_version: str | None = None
    layout: CpuLayout = field(default_factory=CpuLayout)
    order: tuple[int, ...] = ()  # the GPU order of an inherited CUDA_VISIBLE_DEVICES
    reachable: tuple[int, ...] = ()  # under a device cgroup, the GPUs that CUDA numbers 0, 1, ...
    simulated: bool = False
    problem: str | None = None  # why there are no GPUs at all

    @functools.cached_property
    def pool(self) -> tuple[int, ...]:
        """The indices of the devices that steps may use, in the order that steps see them."""
        order = self.order or range(len(self.gpus))
        return tuple(index for index in order if not self.gpus[index].excluded)

    @functools.cached_property
    def cpus(self) -> frozenset[int]:
        """Every CPU that steps may use."""
        if self.layout.allowed is not None:
            return self.layout.allowed
        return frozenset().union(*self.layout.nodes.values(), *(gpu.cpus for gpu in self.gpus))

    @functools.cached_property
    def bandwidth(self) -> tuple[tuple[int, ...], ...]:
        """Nominal GB/s between each two devices; 0 where the links are not known."""
        span = range(len(self.gpus))
        return tuple(tuple(bandwidth(self.link(a, b) or "") for b in span) for a in span)

    @functools.cached_property
    def shares_memory_with(self) -> Mapping[int, tuple[int, ...]]:
        """For each MIG compute instance that shares its memory, the instances it shares it with."""
        parts = [gpu for gpu in self.gpus if gpu.gpu_instance is not None]
        found = {
            a.index: tuple(
                b.index
                for b in parts
                if b is not a and (a.parent, a.gpu_instance) == (b.parent, b.gpu_instance)
            )
            for a in parts
        }
        return {index: mates for index, mates in found.items() if mates}

    def whole(self, index: int) -> int:
        """Return the index of the whole GPU that a device is, or is part of."""
        parent = self.gpus[index].parent
        return index if parent is None else parent

    def link(self, first: int, second: int) -> str | None:
        """Return the link between two devices, if it is known."""
        return self.links[self.whole(first)][self.whole(second)] if self.links else None

    def weakest_link(self, indices: Iterable[int]) -> str | None:
        """Return the worst link within a set; None for one GPU, or where links are unknown."""
        links = {self.link(*pair) for pair in itertools.combinations(indices, 2)}
        return min(filter(None, links), key=bandwidth, default=None)


def instance_of(parent: Gpu, index: int, uuid: str, name: str | None, memory: int | None) -> Gpu:
    """Return a MIG instance, which has its parent's capability and place in the machine."""
    return Gpu(
        index=index,
        uuid=uuid,
        name=name or parent.name,
        compute_capability=parent.compute_capability,
        memory_mib=memory,
        numa_node=parent.numa_node,
        cpus=parent.cpus,
        parent=parent.index,
        excluded=None if parent.excluded == IN_MIG_MODE else parent.excluded,
    )


IN_MIG_MODE = "it is in MIG mode, so only its instances can be used"


def short_bus_id(bus_id: str) -> str:
    """Return a PCI address as sysfs writes it; NVML has an 8-digit domain."""
    parts = bus_id.strip().lower().split(":")
    domain = parts[0].lstrip("0") if len(parts) == 3 else ""
    return ":".join([domain.zfill(4), *parts[-2:]])
