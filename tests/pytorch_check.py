"""Real PyTorch steps side by side, on the CPU: pytorch_check.py PYTHON.

PYTHON is an interpreter that has torch and huggingface_hub. This is not part of the test suite,
because those are large, and because it downloads a small model.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import BIN, Journal, document, gpus, step, tool, workflow, write

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RENDEZVOUS = """
import subprocess, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
subprocess.run(sys.argv[1], shell=True, check=True)
total = torch.ones(1)
dist.all_reduce(total)
print(total.item())
"""
LOADER = """
import torch
loader = torch.utils.data.DataLoader(range(10), num_workers=2, timeout=60)
print(sum(batch.sum().item() for batch in loader))
"""
DOWNLOAD = f"""
import os, huggingface_hub
print(os.stat(huggingface_hub.hf_hub_download("{MODEL}", "model.safetensors")).st_mtime_ns)
"""


def run(script, count, *options):
    """Run so many copies of a script at once, and return the last word that each printed."""
    path = document(workflow(each=step(tool(script, gpus()), range(count))))
    argv = [BIN / "cwl-cuda", "--quiet", "--simulate", "dgx-a100", "--parallel", *options, path]
    done = subprocess.run(argv, stdout=subprocess.PIPE, check=True, timeout=600)
    return [out.split()[-1] for out in json.loads(done.stdout)["each_"]]


def three_torchruns(python):
    journal = Journal()
    together = journal.script(journal.barrier(3))
    script = f"{python} -m torch.distributed.run {write('ranks.py', RENDEZVOUS)} '{together}'"
    return run(script, 3) == ["1.0"] * 3 and journal.most_at_once == 3


def a_loader_under_a_long_tmpdir(python):
    prefix = f"{os.getcwd()}/".ljust(55, "x") + "/"
    return run(f"{python} {write('loader.py', LOADER)}", 1, "--tmpdir-prefix", prefix) == ["45"]


def six_steps_download_once(python):
    names = [name for name in os.environ if name.startswith(("HF_HUB_", "SSL_", "REQUESTS_"))]
    preserved = [f"--preserve-environment={name}" for name in names]
    script = f"{python} {write('download.py', DOWNLOAD)}"
    times = run(script, 6, "--tool-cache", "tools", *preserved)
    return len(set(times)) == 1 and len(list(Path("tools").rglob("blobs/*"))) == 1


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    python, failed = os.path.abspath(sys.argv[1]), False
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        os.chdir(top)
        for name in ("XDG_STATE_HOME", "CWL_CUDA_STATE_DIR", "CWL_CUDA_HISTORY_DIR"):
            os.environ[name] = f"{top}/{name.lower()}"
        for check in (three_torchruns, a_loader_under_a_long_tmpdir, six_steps_download_once):
            passed = check(python)
            print(f"{check.__name__}: {'passed' if passed else 'FAILED'}", flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
