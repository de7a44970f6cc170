"""What the benchmarks share: documents, timed runs and printing."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent.absolute()
BIN = Path(sys.executable).parent
OURS = [BIN / "cwltool", "--enable-ext"]
PLAIN = ["env", "CWL_CUDA_DISABLE=1", *OURS]
GPU = {"cudaVersionMin": "11.0", "cudaComputeCapability": "5.2"}


class Cost(NamedTuple):
    """Of one command. CPU time includes its children's."""

    seconds: float
    cpu_seconds: float
    peak_mb: float


@contextmanager
def scratch():
    """Work in a new folder, with leases of its own."""
    # pip compiles the peers. Under PYTHONDONTWRITEBYTECODE, a checkout would compile at each start.
    compileall.compile_dir(ROOT / "cwl_cuda", quiet=1)
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        os.chdir(folder)
        os.environ["CWL_CUDA_STATE_DIR"] = f"{folder}/state"
        os.environ["XDG_STATE_HOME"] = f"{folder}/home-state"
        os.environ["CWL_CUDA_HISTORY_DIR"] = f"{folder}/history"
        yield Path(folder)


@contextmanager
def engine(script):
    """Start one of the tests' real engines, which needs root."""
    os.environ["LAB"] = f"{Path.cwd()}/lab"
    os.environ["PATH"] += ":/usr/sbin"
    path = ROOT / "tests/engines" / script
    try:
        subprocess.run([path, "start"], check=True)
        for word in subprocess.check_output([path, "env"], text=True).split()[1:]:
            name, _, value = word.partition("=")
            os.environ[name] = os.path.expandvars(value)
        yield
    finally:
        subprocess.run([path, "stop"], check=True)


def scatter(name, items, command, requirements=None, hints=None):
    """Write a workflow that runs the command for each item, which is `$(inputs.item)`."""
    tool = {
        "class": "CommandLineTool",
        "requirements": requirements or {},
        "hints": hints or {},
        "inputs": {"item": "Any"},
        "baseCommand": command[0],
        "arguments": command[1:],
        "outputs": {},
    }
    workflow = {
        "cwlVersion": "v1.2",
        "$namespaces": {
            "cwltool": "http://commonwl.org/cwltool#",
            "gpu": "https://w3id.org/cwl-cuda#",
        },
        "class": "Workflow",
        "requirements": {"ScatterFeatureRequirement": {}},
        "inputs": {"items": "Any[]"},
        "steps": {"each": {"run": tool, "scatter": "item", "in": {"item": "items"}, "out": []}},
        "outputs": {},
    }
    Path(f"{name}.cwl").write_text(json.dumps(workflow))
    Path(f"{name}.json").write_text(json.dumps({"items": list(items)}))
    return [f"{name}.cwl", f"{name}.json"]


def timed(*argv):
    with open("log", "w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{argv} failed:\n{Path('log').read_text()[-3000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def report_steps(path="run.json"):
    return json.loads(Path(path).read_text())["steps"]


def show(what, value):
    print(f"{what}: {value}", flush=True)
