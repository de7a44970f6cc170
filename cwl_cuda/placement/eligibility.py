"""Which of a machine's GPUs could ever serve a request, and why the others cannot."""

from dataclasses import dataclass

from cwl_cuda.base.log import plural
from cwl_cuda.hardware.machine import Gpu, Machine
from cwl_cuda.placement.choose import choose_gpus
from cwl_cuda.request.model import GpuRequest


@dataclass(frozen=True)
class Eligibility:
    """The GPUs that a request can get. If `problem` is set, this is the fallback for a hint."""

    candidates: tuple[int, ...]
    count_min: int
    count_max: int
    link_min: str | None
    problem: str | None = None


def assess(machine: Machine, request: GpuRequest) -> Eligibility:
    """Check what the request could get if the whole machine were idle."""
    reasons = {gpu.index: _reasons_unfit(machine, gpu, request) for gpu in machine.gpus}
    candidates = tuple(index for index in machine.pool if not reasons[index])

    def most(link_min: str | None) -> int:
        counts = range(min(request.count_max, len(candidates)), 0, -1)
        policy = "pack" if link_min else "first"
        return next((n for n in counts if choose_gpus(machine, candidates, n, policy, link_min)), 0)

    joined = most(request.link_min)
    if joined >= request.count_min:
        return Eligibility(candidates, request.count_min, joined, request.link_min)
    existing = most(None)
    if existing >= request.count_min:
        best = choose_gpus(machine, candidates, request.count_min, "pack") or ()
        cause = (
            f"no {request.count_min} of the fitting GPUs are joined by {request.link_min} or "
            f"better: the best set, {list(best)}, has {machine.weakest_link(best)}. "
            "Lower linkMin, or ask for fewer GPUs."
        )
    else:
        cause = machine.problem or _too_few(machine, request, reasons, existing)
    problem = f"it asks for {request.describe()}, and {cause}"
    return Eligibility(candidates, min(existing, request.count_min), existing, None, problem)


def unchecked(machine: Machine, request: GpuRequest) -> list[str]:
    """Return the properties that the request constrains but that are unknown on this machine."""
    gpus = [machine.gpus[index] for index in machine.pool]
    facts = (
        ("CUDA version", request.cuda_version, [machine.cuda_version for _ in gpus]),
        (
            "compute capability",
            request.capability_min or request.capabilities,
            [gpu.compute_capability for gpu in gpus],
        ),
        ("memory", request.vram_mib, [gpu.memory_mib for gpu in gpus]),
        ("model", request.model, [gpu.name for gpu in gpus]),
    )
    return [name for name, asked, known in facts if asked and None in known]


def _reasons_unfit(machine: Machine, gpu: Gpu, request: GpuRequest) -> list[str]:
    if gpu.excluded:
        return [gpu.excluded]
    reasons = list(filter(None, [request.version_shortfall(machine.cuda_version)]))
    reasons += request.shortfalls(gpu.compute_capability, gpu.memory_mib)
    if not request.allows_model(gpu.name):
        reasons.append(f"the model does not match {request.model!r}")
    if gpu.parent is not None and request.count_min > 1:
        reasons.append("a step can use only one MIG instance")
    return reasons


def _too_few(
    machine: Machine, request: GpuRequest, reasons: dict[int, list[str]], found: int
) -> str:
    if not machine.gpus:
        return (
            "this machine has no GPU. Run it on one that has, or try it with --simulate dgx-a100."
        )
    lines = [f"  {gpu.label}: {'; '.join(reasons[gpu.index]) or 'fits'}" for gpu in machine.gpus]
    remedy = "Ask for less, or run it on a machine that has more."
    if request.version_shortfall(machine.cuda_version):
        remedy = "Upgrade the NVIDIA driver, or ask for an older CUDA version."
    elif len(machine.pool) < request.count_min <= len(machine.gpus):
        remedy = "Make more GPUs available to this run, or ask for fewer."
    head = f"only {plural(found, 'GPU')} can serve:" if found else "no GPU can serve:"
    return "\n".join([head, *lines, remedy])
