"""The runner's own cost on empty GPU steps, beside plain cwltool's.

Plain cwltool asks nvidia-smi before each GPU step. It gets a stand-in that answers at once; the
real one takes over 100 ms.
"""

import os
from pathlib import Path
from statistics import median

from harness import GPU, OURS, PLAIN, scatter, scratch, show, timed

SIMULATE = ["--simulate", "dgx-a100"]
ANSWER = "<log><cuda_version>12.4</cuda_version><attached_gpus>8</attached_gpus></log>"


def steps(count):
    return scatter("empty", range(count), ["true"], {"cwltool:CUDARequirement": GPU})


def compare(what, runners, argv, figure, rounds):
    """Run each in turn, show their medians, and return ours."""
    rows = [[getattr(timed(*runner, *argv), figure) for runner in runners] for _ in range(rounds)]
    mine, plain = map(median, zip(*rows, strict=True))
    show(what, f"{mine:.2f} s against {plain:.2f} s: {mine / plain:.3f}")
    return mine


if __name__ == "__main__":
    with scratch() as folder:
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{ANSWER}'\n")
        Path("nvidia-smi").chmod(0o755)
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        ours = [*OURS, *SIMULATE]
        runners = (ours, PLAIN)
        compare("one step, start to exit", runners, steps(1), "seconds", 15)
        small = compare(
            "1,500 steps, CPU time", runners, ["--parallel", *steps(1500)], "cpu_seconds", 5
        )
        _, cpu, peak = timed(*ours, "--parallel", *steps(15000))
        figures = f"{cpu:.1f} s of CPU, {cpu / small:.1f} times our 1,500, in {peak:.0f} MB"
        show("15,000 steps", figures)
