"""The runner's own cost on empty GPU steps, beside plain cwltool's on the same document.

Plain cwltool asks nvidia-smi before each GPU step. It gets a stand-in that answers at once; the
real one takes over 100 ms.
"""

import os
from pathlib import Path
from statistics import median

from harness import GPU, OURS, PLAIN, scatter, scratch, show, timed

SIMULATED = [*OURS, "--simulate", "dgx-a100"]
ANSWER = "<log><cuda_version>12.4</cuda_version><attached_gpus>8</attached_gpus></log>"


def steps(count):
    return scatter("empty", range(count), ["true"], {"cwltool:CUDARequirement": GPU})


def by_turns(argv, figure, rounds):
    """Return our median and plain cwltool's."""
    pairs = [
        [getattr(timed(*runner, *argv), figure) for runner in (SIMULATED, PLAIN)]
        for _ in range(rounds)
    ]
    return map(median, zip(*pairs, strict=True))


if __name__ == "__main__":
    with scratch() as folder:
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{ANSWER}'\n")
        Path("nvidia-smi").chmod(0o755)
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        mine, theirs = by_turns(steps(1), "seconds", 15)
        show("one step, start to exit", f"{mine:.2f} s against {theirs:.2f} s: {mine / theirs:.2f}")
        mine, theirs = by_turns(["--parallel", *steps(1500)], "cpu_seconds", 3)
        show("1,500 steps, CPU time", f"{mine:.1f} s against {theirs:.1f} s: {mine / theirs:.2f}")
        _, cpu, peak = timed(*SIMULATED, "--parallel", *steps(15000))
        show("15,000 steps", f"{cpu:.1f} s of CPU, {cpu / mine:.1f} times that, in {peak:.0f} MB")
