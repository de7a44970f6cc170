"""A 200-step scatter on the tests' real Slurm cluster, beside 200 bare sbatch jobs. Needs root."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path
from statistics import median

from harness import GPU, OURS, engine, report_steps, scatter, scratch, show, timed

STEPS = 200


def bare():
    began = time.perf_counter()
    for _ in range(STEPS):
        options = ["--quiet", "--gres=gpu:1", "--mem=256M", "--output=/dev/null", "--wrap=true"]
        subprocess.run(["sbatch", *options], check=True)
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.2)
    return time.perf_counter() - began


def count_calls(folder):
    (folder / "bin").mkdir()
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        script = folder / "bin" / name
        script.write_text(
            f'#!/bin/sh\necho {name} >> {folder}/calls\nexec {shutil.which(name)} "$@"\n'
        )
        script.chmod(0o755)
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"


if __name__ == "__main__":
    with scratch() as folder, engine("slurm.sh"):
        theirs = bare()
        count_calls(folder)
        Path("machine.json").write_text(
            json.dumps({"gpus": [{"uuid": f"GPU-{c}"} for c in "abcd"]})
        )
        files = scatter("gpu", range(STEPS), ["true"], {"cwltool:CUDARequirement": GPU})
        options = ["--backend", "slurm", "--parallel", "--machine", "machine.json"]
        mine = timed(*OURS, *options, "--gpu-report", "run.json", *files).seconds
        show(f"{STEPS} steps", f"{mine:.1f} s against {theirs:.1f} s: {mine / theirs:.2f}")
        show(
            "for each step",
            f"{mine / STEPS:.2f} s, {(mine - theirs) / STEPS:+.2f} s on bare sbatch",
        )
        show("a step's own time", f"{median(step['run_seconds'] for step in report_steps()):.3f} s")
        show("Slurm calls", dict(Counter(Path("calls").read_text().split())))
