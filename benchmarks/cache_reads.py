"""How much data the cache reads: for a shared input, and for a rerun of finished samples."""

import json
import os
import subprocess
import time
from pathlib import Path

from harness import GPU, OURS, scatter, scratch, show

MIB = 2**20


def mib_read(*argv):
    """Run a command, and return what it and its children have read, from the kernel's count."""
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    counters = Path(f"/proc/{process.pid}/io").read_text().split()
    assert process.wait() == 0
    return int(counters[counters.index("rchar:") + 1]) / MIB


def sparse_file(name, mib):
    with open(name, "wb") as file:
        file.write(name.encode())
        file.truncate(mib * MIB)
    return {"class": "File", "path": name}


def main():
    ours = [*OURS, "--quiet", "--simulate", "dgx-a100", "--parallel", "--outdir", "out"]
    gpu = {"cwltool:CUDARequirement": GPU}
    with scratch():
        reference = sparse_file("reference", 2048)
        items = [{"number": number, "reference": reference} for number in range(16)]
        shared = scatter("shared", items, ["true"], gpu)
        extra = mib_read(*ours, "--cachedir", "cache", *shared) - mib_read(*ours, *shared)
        show("16 steps that share a 2 GiB input read it", f"{extra / 2048:.2f} times")

        items = [sparse_file(f"sample{number}", 8) for number in range(200)]
        samples = scatter("samples", items, ["cp", "$(inputs.item)", "result"], gpu)
        workflow = json.loads(Path(samples[0]).read_text())
        step = workflow["steps"]["each"]
        step["run"]["outputs"] = {"out": {"type": "File", "outputBinding": {"glob": "result"}}}
        step["out"] = ["out"]
        workflow["outputs"] = {"results": {"type": "File[]", "outputSource": "each/out"}}
        Path(samples[0]).write_text(json.dumps(workflow))
        time.sleep(2)  # the checksum of a file that has only just changed is not remembered
        first, rerun = (mib_read(*ours, "--cachedir", "cache", *samples) for _ in range(2))
        start = mib_read(*ours, "--validate", samples[0])
        show("200 samples with 8 MiB in and 8 MiB out, first run", f"{first:.0f} MiB read")
        show("The rerun", f"{rerun:.1f} MiB read; --validate alone reads {start:.1f} MiB")


if __name__ == "__main__":
    main()
