"""The files in a job's folder: the step for the node to run, and the outcome it sends back."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from cwl_cuda.backends.base import Outcome
from cwl_cuda.base.files import check_version, write_atomically
from cwl_cuda.base.values import Version
from cwl_cuda.launch.command import Command
from cwl_cuda.request.model import GpuRequest, Need
from cwl_cuda.usage.report import GpuRecord
from cwl_cuda.usage.sampler import Usage

VERSION = 1
STEP = "step.json"
OUTCOME = "outcome.json"
LOG = "log.json"  # the node's own messages, a line each
OUTPUT = "output.txt"  # what the tool prints and does not capture


@dataclass(frozen=True)
class StepFile:
    """All that a node needs."""

    name: str
    need: Need
    command: Command
    options: dict[str, Any]


def write_step(folder: str, step: StepFile) -> None:
    """Write the step for its owner's eyes alone: it may hold secrets."""
    content = json.dumps({"version": VERSION, **asdict(step)}, default=sorted)
    write_atomically(os.path.join(folder, STEP), content, 0o600)


def take_step(folder: str) -> StepFile | None:
    """Read the step and remove it. Only one job can, so that no step ever runs twice."""
    path = os.path.join(folder, STEP)
    try:
        os.rename(path, taken := f"{path}.{os.getpid()}")
    except FileNotFoundError:
        return None
    with open(taken, encoding="utf-8") as file:
        content = json.load(file)
    os.unlink(taken)
    check_version(content["version"], VERSION, path, "step file")
    need = content["need"]
    if gpu := need["gpu"]:
        for key in ("cuda_version", "capability_min"):
            gpu[key] = gpu[key] and Version(*gpu[key])
        gpu["capabilities"] = tuple(Version(*pair) for pair in gpu["capabilities"])
    need |= {"gpu": gpu and GpuRequest(**gpu), "unknown": frozenset()}
    return StepFile(
        content["name"], Need(**need), Command(**content["command"]), content["options"]
    )


def write_outcome(folder: str, outcome: Outcome) -> None:
    """Send the outcome back."""
    write_atomically(os.path.join(folder, OUTCOME), json.dumps(asdict(outcome)))


def read_outcome(folder: str) -> Outcome | None:
    """Return the outcome, once there is one."""
    try:
        # Listed and not just opened: NFS remembers that a name was missing.
        if OUTCOME not in os.listdir(folder):
            return None
        with open(os.path.join(folder, OUTCOME), encoding="utf-8") as file:
            content = json.load(file)
    except OSError:
        return None
    content["gpus"] = [GpuRecord(**gpu) for gpu in content["gpus"]]
    content["usage"] = content["usage"] and Usage(**content["usage"])
    return Outcome(**content)
