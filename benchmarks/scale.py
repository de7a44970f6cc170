"""What the queue costs when its steps all differ, and when many runs wait."""

import os
import subprocess
import time
from pathlib import Path
from statistics import median

import psutil
from harness import BIN, GPU, OURS, scatter, scratch, show, timed

SIMULATE = ["--simulate", "dgx-a100"]
STEPS, RUNS, SECONDS = 1500, 50, 20


def distinct(rounds):
    ram = {"ResourceRequirement": {"ramMin": "$(inputs.item)"}}
    vram = {"cwltool:CUDARequirement": {**GPU, "cudaVram": "$(inputs.item)"}}
    for what, asked in (("ramMin", ram), ("GPU memory", vram)):

        def cost(values, asked=asked):
            files = scatter("steps", values, ["true"], asked)
            return timed(*OURS, *SIMULATE, "--parallel", *files).cpu_seconds

        pairs = [(cost(range(100, 100 + STEPS)), cost([850] * STEPS)) for _ in range(rounds)]
        differing, equal = map(median, zip(*pairs, strict=True))
        show(
            f"{STEPS} steps that differ in {what}",
            f"{differing:.1f} s of CPU against {equal:.1f} s if equal: {differing / equal:.2f}",
        )


def waiting_runs():
    """Queue runs behind one that holds every GPU, one after the other, and then let them go."""

    def start(*command):
        argv = [BIN / "cwl-cuda", "exec", *SIMULATE, "-n", "8", "--", *command]
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        process.stderr.readline()  # it has its GPUs, or says whom it waits for
        return process

    def cpu_seconds():
        return sum(sum(psutil.Process(run.pid).cpu_times()[:2]) for run in runs)

    holder = start("cat")
    runs = [start("sh", "-c", f"echo {number} >> order") for number in range(RUNS)]
    before = cpu_seconds()
    time.sleep(SECONDS)
    share, began = (cpu_seconds() - before) / SECONDS, time.monotonic()
    for run in (holder, *runs):
        run.communicate()
    order = list(map(int, Path("order").read_text().split()))
    os.unlink("order")
    show(
        f"{RUNS} waiting runs",
        f"{share:.2f} of a core; served in {time.monotonic() - began:.1f} s, "
        f"{sum(place != number for place, number in enumerate(order))} out of their place",
    )


if __name__ == "__main__":
    with scratch():
        waiting_runs()
        distinct(3)
