"""A run over a sample sheet: against a hand-written scatter, and as the sheet grows."""

import json
import random
import shutil
import time
from pathlib import Path
from statistics import median

from harness import GPU, OURS, report_steps, scratch, show, timed

RUN = [*OURS, "--simulate", "dgx-a100", "--max-gpus", "4", "--gpu-report", "run.json"]
STAGES = ("trim", "align", "call")


def write_workflows():
    """Write a CPU, GPU and CPU pipeline for one sample, and a wrapper that scatters it."""
    steps, before = {}, {}
    for name in STAGES:
        tool = {
            "class": "CommandLineTool",
            "requirements": {"cwltool:CUDARequirement": GPU} if name == "align" else {},
            "inputs": {"sample": "string", "seconds": "string", "before": "File?"},
            "arguments": ["sh", "-c", "sleep $0; echo $1", "$(inputs.seconds)", "$(inputs.sample)"],
            "stdout": f"{name}.txt",
            "outputs": {"out": "stdout"},
        }
        sources = {"sample": "sample", "seconds": name, **before}
        steps[f"{name}_step"] = {"run": tool, "in": sources, "out": ["out"]}
        before = {"before": f"{name}_step/out"}
    ports = ["sample", *STAGES]
    head = {"cwlVersion": "v1.2", "class": "Workflow"}
    head["$namespaces"] = {"cwltool": "http://commonwl.org/cwltool#"}
    one = {"inputs": dict.fromkeys(ports, "string"), "steps": steps}
    one["outputs"] = {"out": {"type": "File", "outputSource": before["before"]}}
    each = {"run": "one.cwl", "scatter": ports, "scatterMethod": "dotproduct", "out": ["out"]}
    wrapper = {
        "requirements": {"ScatterFeatureRequirement": {}, "SubworkflowFeatureRequirement": {}},
        "inputs": dict.fromkeys(ports, "string[]"),
        "steps": {"each": each | {"in": {port: port for port in ports}}},
        "outputs": {"out": {"type": "File[]", "outputSource": "each/out"}},
    }
    Path("one.cwl").write_text(json.dumps(head | one))
    Path("wrapper.cwl").write_text(json.dumps(head | wrapper))


def write_inputs(count, seconds):
    rows = [[f"s{n}", *(f"{seconds(stage):.2f}" for stage in STAGES)] for n in range(count)]
    header = ["sample", *STAGES]
    Path("sheet.csv").write_text("".join(f"{','.join(row)}\n" for row in [header, *rows]))
    Path("job.json").write_text(json.dumps(dict(zip(header, zip(*rows, strict=True), strict=True))))


def run(*argv):
    shutil.rmtree("out", ignore_errors=True)
    return timed(*RUN, "--outdir", "out", *argv)


def against_a_wrapper():
    pairs = []
    for seed in range(3):
        dice = random.Random(seed)
        write_inputs(48, lambda stage, d=dice: d.uniform(0.5, 1.5) * (1 if stage == "align" else 2))
        ours = run("--parallel-max", "32", "--samples", "sheet.csv", "one.cwl")
        theirs = run("--parallel-max", "32", "--parallel", "wrapper.cwl", "job.json")
        pairs.append((ours.seconds, theirs.seconds))
    ours, theirs = map(median, zip(*pairs, strict=True))
    show("48 samples", f"{ours:.1f} s against {theirs:.1f} s with a wrapper: {ours / theirs:.3f}")


def as_the_sheet_grows():
    costs = []
    for count in (1000, 10000):
        write_inputs(count, lambda _: 0)
        began = time.time()
        costs.append(cost := run("--parallel-max", "8", "--samples", "sheet.csv", "one.cwl"))
        first = min(step["started"] for step in report_steps()) - began
        figures = f"{cost.cpu_seconds:.0f} s of CPU, {cost.peak_mb:.0f} MB"
        show(f"{count} samples", f"{figures}, the first step after {first:.1f} s")
    show("CPU time, 10,000 against 1,000", f"{costs[1].cpu_seconds / costs[0].cpu_seconds:.1f}")


if __name__ == "__main__":
    with scratch():
        write_workflows()
        against_a_wrapper()
        as_the_sheet_grows()
