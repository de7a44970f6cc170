"""16 small CUDA steps that share a real GPU, beside plain cwltool's unchecked --parallel."""

from harness import GPU, OURS, PLAIN, ROOT, scatter, scratch, show, timed

if __name__ == "__main__":
    with scratch():
        command = ["python3", str(ROOT / "examples/cuda_work.py"), "2048", "2"]
        hints = {"gpu:Placement": {"share": True, "vramMin": 3072}}
        files = scatter("small", range(16), command, {"cwltool:CUDARequirement": GPU}, hints)
        mine = timed(*OURS, "--parallel", *files).seconds
        theirs = timed(*PLAIN, "--parallel", *files).seconds
    show("16 sharing steps", f"{mine:.1f} s against {theirs:.1f} s: {mine / theirs:.2f}")
