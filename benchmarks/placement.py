"""How well and how fast GPUs are chosen. Usage: placement.py FOLDER_OF_TOPO_TEXTS."""

import heapq
import random
import sys
import time
from collections import Counter
from pathlib import Path

from harness import show

from cwl_cuda import Gpu, Machine, load_machine, place

SIZES, WEIGHTS, LOAD = (1, 2, 4), (5, 3, 2), 0.6


def well_placed(machine, policy, seed, tally):
    """Serve a stream in order, and count the jobs that get the best weakest link."""
    chance = random.Random(seed)
    best = {size: place(machine, size).weakest_link for size in SIZES}
    rate = LOAD * len(machine.gpus) / 1.9  # jobs last 1 and take 1.9 GPUs, on average
    arrival = now = 0.0
    free, running = set(machine.pool), []
    for _ in range(1000):
        arrival += chance.expovariate(rate)
        (size,), seconds = chance.choices(SIZES, WEIGHTS), chance.expovariate(1)
        now = max(now, arrival)
        while running and (running[0][0] <= now or len(free) < size):
            ended, gpus = heapq.heappop(running)
            now = max(now, ended)
            free.update(gpus)
        placement = place(machine, size, free=free, policy=policy)
        free.difference_update(placement.indices)
        heapq.heappush(running, (now + seconds, placement.indices))
        if size > 1:
            tally[placement.weakest_link == best[size]] += 1


def made_up(count, link, per_node):
    gpus = tuple(Gpu(index=n, uuid=f"GPU-{n}", numa_node=n // per_node) for n in range(count))
    span = range(count)
    links = tuple(tuple("X" if a == b else link(min(a, b), max(a, b)) for b in span) for a in span)
    return Machine(gpus=gpus, links=links)


def random_machine(seed, names):
    return made_up(16, lambda a, b: random.Random(f"{seed} {a} {b}").choice(names), 1 + seed % 4)


def slowest(machines, policy):
    """Return the slowest choice in ms, over all counts; each the best of three tries."""

    def once(machine, count):
        began = time.perf_counter()
        place(machine, count, policy=policy)
        return (time.perf_counter() - began) * 1000

    cases = ((machine, count + 1) for machine in machines for count in range(len(machine.gpus)))
    return max(min(once(*case) for _ in range(3)) for case in cases)


if __name__ == "__main__":
    published = [load_machine(path) for path in sorted(Path(sys.argv[1]).glob("*.txt"))]
    large = [machine for machine in published if len(machine.gpus) >= 7]
    uneven = [machine for machine in large if len({x for row in machine.links for x in row}) > 2]
    for policy in ("pack", "first"):
        tally = Counter()
        for machine in uneven:
            for seed in range(5):
                well_placed(machine, policy, seed, tally)
        share = f"{tally[True] / tally.total():.1%} of {tally.total()}"
        show(f"{policy}: multi-GPU jobs with the best link, on {len(uneven)} machines", share)
    mixes = (
        ["SYS"],
        ["NV1"] + ["SYS"] * 4,
        ["NV2"] * 20 + ["SYS"],
        ["NV2", "NV1", "PIX", "PHB", "SYS"],
    )
    groups = {
        "7 and 8 GPUs, published": large,
        "16 GPUs, random links": [random_machine(seed, mix) for mix in mixes for seed in range(4)],
        "72 GPUs on one switch": [made_up(72, lambda a, b: "NV18", n) for n in (1, 2, 18, 36, 72)],
    }
    for name, machines in groups.items():
        times = (
            f"{policy} {slowest(machines, policy):.2f} ms" for policy in ("pack", "spread", "first")
        )
        show(f"slowest choice, {name}", ", ".join(times))
