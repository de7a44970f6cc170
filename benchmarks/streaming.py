"""How long GPUs wait for the runner: between scatters, for checksums, and between two steps."""

import itertools
import json
import os
import random
import sys
from pathlib import Path
from statistics import median

from harness import GPU, OURS, report_steps, scatter, scratch, show, timed

CUDA = {"cwltool:CUDARequirement": GPU}
RUN = [*OURS, "--parallel", "--gpu-report", "run.json", "--outdir", "out"]
FOUR, EIGHT = (["--simulate", name] for name in ("pcie-2socket", "dgx-a100"))
STAGES = {
    "prep": {"ResourceRequirement": {"coresMin": 4, "ramMin": 16}},
    "infer": CUDA,
    "post": {"ResourceRequirement": {"coresMin": 2, "ramMin": 16}},
}


def span(*argv):
    timed(*RUN, *argv)
    steps = report_steps()
    return max(step["ended"] for step in steps) - min(step["started"] for step in steps)


def write_chains(seconds):
    """Write the same work as three chained scatters, and as one scatter of chains."""
    plain, scattered, before = {}, {}, {}
    for name, requirements in STAGES.items():
        tool = {
            "class": "CommandLineTool",
            "requirements": requirements,
            "inputs": {"seconds": "float", "before": "File?"},
            "arguments": ["sleep", "$(inputs.seconds)"],
            "outputs": {"out": "stdout"},
        }
        plain[name] = {"run": tool, "in": {"seconds": f"{name}_s", **before}, "out": ["out"]}
        scattered[name] = plain[name] | {
            "scatter": ["seconds", *before],
            "scatterMethod": "dotproduct",
        }
        before = {"before": f"{name}/out"}
    ports = [f"{name}_s" for name in STAGES]
    chain = {"class": "Workflow", "inputs": dict.fromkeys(ports, "float"), "outputs": {}}
    each = {"run": chain | {"steps": plain}, "in": {port: port for port in ports}, "out": []}
    head = {
        **chain,
        "cwlVersion": "v1.2",
        "$namespaces": {"cwltool": "http://commonwl.org/cwltool#"},
        "requirements": {"ScatterFeatureRequirement": {}, "SubworkflowFeatureRequirement": {}},
        "inputs": dict.fromkeys(ports, "float[]"),
    }
    each |= {"scatter": ports, "scatterMethod": "dotproduct"}
    Path("chained.cwl").write_text(json.dumps(head | {"steps": scattered}))
    Path("of-chains.cwl").write_text(json.dumps(head | {"steps": {"each": each}}))
    Path("job.json").write_text(json.dumps(dict(zip(ports, seconds, strict=True))))


def chained_scatters():
    dice, ranges = random.Random(0), ((1, 3), (0.8, 2.4), (0.5, 1.5))
    write_chains([[round(dice.uniform(*each), 2) for _ in range(40)] for each in ranges])
    peer = span(*FOUR, "of-chains.cwl", "job.json")
    for options in ([], ["--no-stream"]):
        ours = span(*FOUR, *options, "chained.cwl", "job.json")
        show(f"chained scatters {options}", f"{ours:.1f} s against {peer:.1f} s: {ours / peer:.2f}")


def long_chain():
    costs = []
    for length in (500, 5000):
        write_chains([[0] * length] * 3)
        costs.append(timed(*RUN, *FOUR, "chained.cwl", "job.json").cpu_seconds)
    show(
        "CPU time, 5,000 against 500",
        f"{costs[1]:.1f} s, {costs[0]:.1f} s: {costs[1] / costs[0]:.1f}",
    )


def large_file(name, gibibytes):
    with open(name, "wb") as file:
        for _ in range(gibibytes * 64):
            file.write(os.urandom(1024) * 16384)
    return {"class": "File", "path": name}


def shared_input():
    data = large_file("shared", 2)
    files = scatter("shared", [{"data": data, "n": n} for n in range(16)], ["sleep", "3"], CUDA)
    seconds = span(*EIGHT, "--cachedir", "cache", *files)
    show("16 cached steps that share 2 GiB", f"{seconds / 6:.2f} times the bound of 6 s")
    os.unlink("shared")


def gap(what, item, seconds, requirements, kind="Any"):
    """Show the time from one command's end to the next one's start, on one GPU.

    A range of GPUs is not prepared ahead, so that is the baseline.
    """
    script = (
        f"date +%s.%N >> {Path.cwd()}/times; sleep {seconds}; date +%s.%N >> {Path.cwd()}/times"
    )
    gaps = []
    for most in (1, 2):
        Path("times").write_text("")
        needs = {
            "cwltool:CUDARequirement": GPU | {"cudaDeviceCountMin": 1, "cudaDeviceCountMax": most}
        }
        files = scatter("gap", [item] * 5, ["sh", "-c", script], needs | requirements)
        text = Path(files[0]).read_text().replace('"item": "Any"', f'"item": "{kind}"')
        Path(files[0]).write_text(text)
        timed(*RUN, "--simulate", "two.json", "--max-gpus", most, *files)
        times = list(map(float, Path("times").read_text().split()))
        gaps.append(median(b - a for a, b in list(itertools.pairwise(times))[1::2]))
    show(
        f"the gap before {what}",
        f"{gaps[0]:.3f} s against {gaps[1]:.3f} s: {gaps[0] / gaps[1]:.3f}",
    )


def gaps():
    card = {"compute_capability": "8.0", "memory_mib": 40960}
    cards = [{"uuid": f"GPU-{n}", **card} for n in "ab"]
    Path("two.json").write_text(json.dumps({"version": 1, "cuda_version": "12.4", "gpus": cards}))
    gap("a plain step", 0, 0.5, {})
    listing = [{"entry": "$(inputs.item)", "writable": True}]
    gap(
        "a writable 1 GiB entry",
        large_file("big", 1),
        6,
        {"InitialWorkDirRequirement": {"listing": listing}},
    )
    for number in range(2000):
        Path(f"tree/{number % 40}").mkdir(parents=True, exist_ok=True)
        Path(f"tree/{number % 40}/{number}").touch()
    deep = {"LoadListingRequirement": {"loadListing": "deep_listing"}}
    gap("a listing of 2,000 files", {"class": "Directory", "path": "tree"}, 2, deep, "Directory")


def javascript():
    needs = CUDA | {"InlineJavascriptRequirement": {}}
    files = scatter("js", range(300), ["true", "$(inputs.item + 1)"], needs)
    plain = scatter("plain", range(300), ["true", "$(inputs.item)"], CUDA)
    with_js, without = (timed(*RUN, *EIGHT, *each).cpu_seconds for each in (files, plain))
    show(
        "the runner's CPU time for 300 steps",
        f"{with_js:.1f} s with JavaScript, {without:.1f} s without",
    )


SHAPES = (chained_scatters, shared_input, gaps, long_chain, javascript)

if __name__ == "__main__":
    with scratch():
        for shape in SHAPES:
            if shape.__name__ in sys.argv or len(sys.argv) == 1:
                shape()
