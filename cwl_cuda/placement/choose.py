"""Asking a policy for GPUs, and checking its answer."""

import operator
from collections.abc import Callable, Iterable, Sequence

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.links import bandwidth
from cwl_cuda.base.log import plural
from cwl_cuda.base.plugins import load_plugin
from cwl_cuda.hardware.machine import Machine
from cwl_cuda.placement.policies.first import first
from cwl_cuda.placement.policies.pack import cost_of_taking, pack
from cwl_cuda.placement.policies.spread import crowding, spread
from cwl_cuda.placement.search import Search

Policy = Callable[[Machine, Sequence[int], int], Iterable[int]]
# Listed here to avoid a search of the entry points, which would slow down every Slurm job.
_BUILT_IN: dict[str, Policy] = {"first": first, "pack": pack, "spread": spread}


def load_policy(policy: str | Policy) -> Policy:
    """Return the policy with this name."""
    if not isinstance(policy, str):
        return policy
    return _BUILT_IN.get(policy) or load_plugin("cwl_cuda.policies", policy, "GPU policy")


def choose_gpus(
    machine: Machine,
    candidates: Sequence[int],
    count: int,
    policy: str | Policy,
    link_min: str | None = None,
) -> tuple[int, ...] | None:
    """Return `count` of the candidates in the pool's order, or None if no set will do."""
    if count > 1:  # CUDA gives a process one MIG instance at most
        candidates = [index for index in candidates if machine.gpus[index].parent is None]
    if len(candidates) < count:
        return None
    if count == 0:
        return ()
    function = load_policy(policy)
    if lacks_links(machine, policy):
        if function is pack:
            by_size = sorted(candidates, key=lambda index: machine.gpus[index].memory_mib or 0)
            candidates = by_size[:count]
        function = first
    chosen = _ask(function, policy, machine, tuple(candidates), count)
    if not _is_joined(machine, chosen, link_min):
        # No set has a better weakest link than pack's.
        chosen = pack(machine, candidates, count)
        if not _is_joined(machine, chosen, link_min):
            return None
    return tuple(index for index in machine.pool if index in chosen)


def lacks_links(machine: Machine, policy: str | Policy) -> bool:
    """Return True if the policy needs the GPU links, and they are unknown on this machine."""
    return machine.links is None and load_policy(policy) in (pack, spread)


def is_bounded(
    machine: Machine, candidates: Sequence[int], count: int, policy: str | Policy
) -> bool:
    """Return True if there are too many sets for an exact search, so the best may be missed."""
    function = load_policy(policy)
    if function not in (pack, spread):
        return False
    search = Search(machine, candidates, count)
    if function is spread:
        return not search.is_exact(crowding(machine, search.indices))
    return not search.is_exact(cost_of_taking(machine, search))


def _is_joined(machine: Machine, indices: Iterable[int], link_min: str | None) -> bool:
    weakest = machine.weakest_link(indices) if link_min else None
    return not (weakest and link_min) or bandwidth(weakest) >= bandwidth(link_min)


def _ask(
    function: Policy, name: object, machine: Machine, candidates: tuple[int, ...], count: int
) -> list[int]:
    subject = f"the GPU policy {getattr(name, '__name__', name)!r}"
    remedy = "Fix the policy, or choose another with --gpu-policy."
    try:
        answer = function(machine, candidates, count)
    except Exception as error:
        raise CwlCudaError(f"{subject} failed: {error!r}. {remedy}") from error
    try:
        chosen = [operator.index(index) for index in answer]
    except TypeError:
        chosen = []
    if len(chosen) != count or len(set(chosen).intersection(candidates)) != count:
        raise CwlCudaError(
            f"{subject} returned {chosen or answer!r}, and must return {plural(count, 'GPU')} "
            f"out of {list(candidates)}, each once. {remedy}"
        )
    return chosen
