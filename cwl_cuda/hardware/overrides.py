"""Applying the site file's corrections to a machine."""

from collections.abc import Iterable
from dataclasses import replace

from cwl_cuda.base.log import logger
from cwl_cuda.base.site import GpuOverride
from cwl_cuda.hardware.machine import Gpu, Machine, short_bus_id


def apply_overrides(machine: Machine, overrides: Iterable[GpuOverride]) -> Machine:
    """Return the corrected machine. Later overrides win. They also apply to MIG instances."""
    gpus = list(machine.gpus)
    for override in overrides:
        named = [gpu.index for gpu in machine.gpus if is_named(override.gpu, gpu)]
        if not named:
            # Not an error: one file may serve a whole cluster.
            logger.warning("%s: this machine has no GPU %s.", override.where, override.gpu)
        for gpu in machine.gpus:
            if gpu.index in named or gpu.parent in named:
                gpus[gpu.index] = _corrected(machine, gpus[gpu.index], override)
    return replace(machine, gpus=tuple(gpus))


def is_named(key: str, gpu: Gpu) -> bool:
    """Tell whether this is the GPU's UUID, index or bus id."""
    return key in (gpu.uuid, str(gpu.index)) or short_bus_id(key) == gpu.bus_id


def _corrected(machine: Machine, gpu: Gpu, override: GpuOverride) -> Gpu:
    if override.numa_node is not None:
        neighbours = (g.cpus for g in machine.gpus if g.numa_node == override.numa_node)
        cpus = machine.layout.nodes.get(override.numa_node) or next(neighbours, gpu.cpus)
        gpu = replace(gpu, numa_node=override.numa_node, cpus=cpus)
    if override.cpus is not None:
        gpu = replace(gpu, cpus=override.cpus)
    if override.exclude is not None:
        reason = f"the site file excludes it ({override.where})" if override.exclude else None
        gpu = replace(gpu, excluded=machine.gpus[gpu.index].excluded or reason)
    return gpu
