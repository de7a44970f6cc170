"""How close 60 steps of 1, 2 and 4 GPUs come to keeping 8 simulated GPUs always busy."""

import heapq
import random
from statistics import fmean

from harness import GPU, OURS, report_steps, scatter, scratch, show, timed

GPUS, SEEDS = 8, 5


def first_come_first_served(steps):
    """Return the time that a queue with no overtaking and no overhead would take."""
    now, free, running = 0.0, GPUS, []
    for step in steps:
        while free < step["gpus"]:
            now, freed = heapq.heappop(running)
            free += freed
        free -= step["gpus"]
        heapq.heappush(running, (now + step["seconds"], step["gpus"]))
    return max(running)[0]


def measure(seed):
    chance = random.Random(seed)
    sizes = chance.sample([1] * 30 + [2] * 18 + [4] * 12, 60)
    steps = [{"gpus": size, "seconds": round(chance.uniform(1, 2), 2)} for size in sizes]
    ideal = sum(step["gpus"] * step["seconds"] for step in steps) / GPUS
    request = {"cwltool:CUDARequirement": {**GPU, "cudaDeviceCountMin": "$(inputs.item.gpus)"}}
    files = scatter("mixed", steps, ["sleep", "$(inputs.item.seconds)"], request)
    cost = timed(*OURS, "--simulate", "dgx-a100", "--parallel", "--gpu-report", "run.json", *files)
    ran = report_steps()
    span = max(step["ended"] for step in ran) - min(step["queued"] for step in ran)
    return span / ideal, cost.seconds / ideal, first_come_first_served(steps) / ideal


if __name__ == "__main__":
    with scratch():
        rows = [measure(seed) for seed in range(SEEDS)]
    names = (
        "first step queued to last ended",
        "the whole command",
        "first come, first served (model)",
    )
    for name, ratios in zip(names, zip(*rows, strict=True), strict=True):
        show(f"{name}, over GPU-seconds / 8", f"mean {fmean(ratios):.3f}, worst {max(ratios):.3f}")
