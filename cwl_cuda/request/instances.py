"""Choosing the cheapest instance type that a step fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cwl_cuda.base.log import duration, plural
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.values import MIB, Version
from cwl_cuda.request.model import Need

_USABLE_RAM_PERCENT = 95


@dataclass(frozen=True, kw_only=True)
class InstanceType:
    """One instance type. Sizes are in bytes. Omitted values are None, and are not checked."""

    name: str
    price: float = 0
    vcpus: int | None = None
    ram: int | None = None
    scratch: int | None = None
    preemptible: bool = False
    gpus: int = 0
    capability: Version | None = None
    cuda_version: Version | None = None
    vram: int | None = None
    gres: str | None = None
    partition: str | None = None
    constraint: str | None = None
    options: tuple[str, ...] = ()  # for sbatch
    max_seconds: int | None = None
    node_selector: tuple[tuple[str, str], ...] = ()  # for Kubernetes
    resource: str | None = None  # Kubernetes' name for its GPUs

    @property
    def model(self) -> str | None:
        """The name of its GPUs, if its node selector gives that."""
        return dict(self.node_selector).get("nvidia.com/gpu.product")

    @property
    def is_shared(self) -> bool:
        """Whether a step gets only a share of a GPU's time."""
        return (self.resource or "").endswith(".shared") or (self.model or "").endswith("-SHARED")

    @property
    def usable_gpus(self) -> int:
        """How many GPUs one step can have. Two shares or MIG instances are not two GPUs."""
        is_part = self.is_shared or "mig-" in f"{self.resource} {self.model}".lower()
        return min(self.gpus, 1) if is_part else self.gpus


def choose_instance(
    menu: Sequence[InstanceType], need: Need, count: int, settings: Settings
) -> InstanceType | None:
    """Return the cheapest type that meets the need with `count` GPUs.

    A step without GPUs gets a type with GPUs only if no other type fits.
    """
    fitting = (kind for kind in menu if not _shortfalls(kind, need, count, settings))
    return min(
        fitting,
        key=lambda t: (t.gpus > 0 and not count, t.price, -(t.ram or 0), -(t.vcpus or 0), t.name),
        default=None,
    )


def explain_no_instance(
    menu: Sequence[InstanceType], need: Need, count: int, settings: Settings
) -> str:
    """Return why each type falls short."""
    lines = [
        f"  {kind.name}: {'; '.join(_shortfalls(kind, need, count, settings))}"
        for kind in sorted(menu, key=lambda kind: (kind.price, kind.name))
    ]
    return "\n".join(["no instance type fits:", *lines, "Ask for less, or add a type to the menu."])


def _shortfalls(kind: InstanceType, need: Need, count: int, settings: Settings) -> list[str]:
    reasons = []
    cores = math.ceil(need.cores_min)
    ram = need.ram_min + settings.reserve_ram + settings.reserve_ram_per_core * cores
    # An image is on disk twice while it is unpacked.
    scratch = need.tmpdir + need.outdir + 2 * need.image_mib
    if kind.preemptible != settings.preemptible:
        reasons.append(
            "it is preemptible, which needs --preemptible"
            if kind.preemptible
            else "not preemptible"
        )
    if kind.vcpus is not None and kind.vcpus < cores:
        reasons.append(f"it has {plural(kind.vcpus, 'core')}, not {cores}")
    if kind.ram is not None and kind.ram * _USABLE_RAM_PERCENT < ram * MIB * 100:
        usable = kind.ram * _USABLE_RAM_PERCENT // 100 // MIB
        reasons.append(f"it has {usable} MiB of usable RAM, not {ram}")
    if kind.scratch is not None and kind.scratch < scratch * MIB:
        reasons.append(f"it has {kind.scratch // MIB} MiB of scratch, not {scratch}")
    if kind.max_seconds and need.time_limit and need.time_limit > kind.max_seconds:
        reasons.append(
            f"its MaxTime is {duration(kind.max_seconds)}, not {duration(need.time_limit)}"
        )
    if need.gpu and count:
        if kind.gpus < count:
            reasons.append(f"it has {plural(kind.gpus, 'GPU')}, not {count}")
        elif kind.usable_gpus < count:
            reasons.append("a step can use only one share or MIG instance")
        if kind.is_shared and need.gpu.share is False:
            reasons.append("its GPUs are shared")
        if not need.gpu.allows_model(kind.model):
            reasons.append(f"the model does not match {need.gpu.model!r}")
        if kind.gpus:
            reasons += filter(None, [need.gpu.version_shortfall(kind.cuda_version)])
            reasons += need.gpu.shortfalls(kind.capability, kind.vram and kind.vram // MIB)
    return reasons
