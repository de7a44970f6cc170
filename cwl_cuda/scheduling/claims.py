"""The scheduler's inputs: claims, the tenants of a GPU, and what others use."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cwl_cuda.hardware.machine import Gpu, Machine
from cwl_cuda.leases.records import Record


@dataclass(frozen=True)
class Tenant:
    """How a step shares a GPU. By default it does not share."""

    share: bool = False  # it may share with any step that also has `share`
    slots: int = 1  # the most steps of this run on the GPU, including this one
    vram_mib: int = 0
    load: float = 0  # the percent of a GPU's time that it is known to use

    def fits(self, gpu: Gpu, others: Sequence[Tenant], external_mib: int = 0) -> bool:
        """Return True if it may join the others. Unleased processes hold `external_mib`."""
        if not others:
            return True
        if not self.share and self.slots == 1:
            return False
        everyone = [*others, self]
        booked = external_mib + sum(tenant.vram_mib for tenant in everyone)
        allowed = all(t.share for t in everyone) or len(everyone) <= min(t.slots for t in everyone)
        allowed = allowed and sum(tenant.load for tenant in everyone) < 100
        return allowed and (gpu.memory_mib is None or booked <= gpu.memory_mib)


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The resources that a step waits for."""

    cores: int = 0  # of the budget
    ram: int = 0
    candidates: tuple[int, ...] = ()
    avoid: frozenset[int] = frozenset()  # candidates to use only if the others are not enough
    count_min: int = 0
    count_max: int = 0
    fair: bool = False  # whether a count range leaves GPUs for other waiting steps
    link_min: str | None = None
    policy: str = "pack"
    tenant: Tenant = Tenant()
    tool: str | None = None  # the tool whose estimate, if any, replaces `tenant`
    cpu_binding: str = "none"
    cpus: int = 1  # the minimum number of CPUs to bind to


@dataclass(frozen=True, kw_only=True)
class ExternalUse:
    """What other runs and outside processes use. GPUs are given by index."""

    leases: Sequence[Record] = ()
    waits: Sequence[Record] = ()  # oldest first
    taken: frozenset[int] = frozenset()  # by processes without a lease
    # Memory held by processes without a lease. Idle GPUs are not listed.
    external_mib: Mapping[int, int] = field(default_factory=dict)
    settling: frozenset[int] = frozenset()  # still freeing a step's memory, or not yet read
    unshared: frozenset[int] = frozenset()  # GPUs that allow only one process
    drained: frozenset[int] = frozenset()  # taken out of use; each is in `leases` too
    # How many more GPUs the per-user cap allows, and the GPUs that the user's other runs hold.
    user_room: float = math.inf
    user_gpus: frozenset[int] = frozenset()


class ExternalUseByGpu:
    """An ExternalUse indexed by GPU, to check which GPUs a step could use."""

    def __init__(self, machine: Machine, outside: ExternalUse) -> None:
        self.outside = outside
        self._machine = machine
        self.tenants: dict[int, list[Tenant]] = defaultdict(list)
        for lease in outside.leases:
            for gpu in lease.gpus:
                self.tenants[gpu].append(Tenant(lease.share, vram_mib=lease.vram_mib))
        self.exclusive_cpus = frozenset().union(*(each.exclusive_cpus for each in outside.leases))

    def admits(self, tenant: Tenant, gpu: int, own: Sequence[Tenant] = ()) -> bool:
        """Return True if the tenant fits on the GPU with other runs' tenants and with `own`."""
        others = [*self.tenants[gpu], *own]
        if others and gpu in self.outside.unshared:
            return False
        external = self.outside.external_mib.get(gpu, 0)
        return gpu not in self.outside.taken and tenant.fits(
            self._machine.gpus[gpu], others, external
        )

    def open_to(self, tenant: Tenant, gpus: Sequence[int]) -> Sequence[int]:
        """Return those of the GPUs that the tenant could have, if the run held none."""
        if not (self.outside.leases or self.outside.taken):
            return gpus
        return [gpu for gpu in gpus if self.admits(tenant, gpu)]
