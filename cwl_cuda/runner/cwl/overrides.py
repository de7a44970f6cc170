"""Applying --for-step to a workflow's tools, and warning of steps that are likely to fail."""

import contextlib
import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cwltool.process import Process

from cwl_cuda.base.arguments import split_arguments, without_replaced_mounts
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import make_folder, user_state
from cwl_cuda.base.log import logger, printable
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.step_changes import combine, parse_changes, read_values
from cwl_cuda.launch.command import Command
from cwl_cuda.request.changes import NEED_A_GPU
from cwl_cuda.request.dialects import Kind
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.survey import leaf_processes
from cwl_cuda.usage.lookout import unasked_gpu_warning

_COUNT_INPUT = re.compile(
    r"(?:^|_)(?:(?:n|nb|no|num|number|count)_?(?:of_?)?gpus?|gpus?_?(?:count|num|number))$|^gpus$",
    re.IGNORECASE,
)
_COMMAND_PARTS = ("baseCommand", "arguments", "stdin", "inputs")


def change_steps(process: Process, settings: Settings) -> dict[str, dict[str, str]]:
    """Store each tool's overrides in it. Return them as the user wrote them, by step name."""
    leaves = list(leaf_processes(process))
    typed = parse_changes(settings.for_step or "")
    for change in (*settings.step_changes, *typed):
        if not any(change.matches(leaf.name) for leaf in leaves):
            names = ", ".join(printable(leaf.name) for leaf in leaves)
            problem = f"{change.glob!r} matches no step. The steps are: {names}."
            if change in typed:
                raise CwlCudaError(f"--for-step: {problem}")
            if change.source:
                logger.warning("%s: %s", change.source, problem)
    written: dict[str, dict[str, str]] = {}
    for leaf in leaves:
        if isinstance(leaf.process, GpuTool):
            own = (c for c in (*settings.step_changes, *typed) if c.matches(leaf.name))
            written[leaf.name] = combine(own)
            leaf.process.place = leaf.name
            leaf.process.changes = read_values(written[leaf.name])
    on_gpus = [
        ln.name for ln in leaves if isinstance(ln.process, GpuTool) and ln.process.asks_for_gpu
    ]
    for change in typed:
        if (idle := NEED_A_GPU & dict(change.written).keys()) and not any(
            map(change.matches, on_gpus)
        ):
            logger.warning(
                "--for-step: no step that matches %r asks for a GPU, "
                "so %s changes nothing. Add gpus=1.",
                change.glob,
                min(idle),
            )
    return written


def change_command(command: Command, tool: GpuTool, settings: Settings) -> Command:
    """Apply the overrides of the time limit and of the engine's arguments to a command."""
    if "time" in tool.changes:
        command = replace(command, time_limit=tool.changes["time"] or None)
    return command.with_engine_args(engine_args_of(tool, settings))


def engine_args_of(tool: GpuTool, settings: Settings) -> list[str]:
    """Return the extra arguments for a tool's container engine."""
    texts = filter(None, (settings.engine_args, tool.changes.get("engine-args")))
    return without_replaced_mounts([word for text in texts for word in split_arguments(text)])


def count_warning(tool: GpuTool, name: str, need: Need, inputs: Mapping[str, Any]) -> str | None:
    """Return a warning if a tool asks for a range of GPUs, but takes its count from an input."""
    request, block = need.gpu, tool.block(Kind.CUDA)
    if not request or request.count_min == request.count_max or "gpus" in tool.changes:
        return None
    parts = [tool.tool.get(key) for key in _COMMAND_PARTS] + tool.requirements + tool.hints
    command = json.dumps(parts, default=str)
    if "cudaDeviceCount" in command or need.unknown & {"count_min", "count_max"}:
        return None
    for key, port in tool.input_ports.items():
        mention = re.compile(rf"inputs\W{{1,3}}{re.escape(key)}\b")
        reaches = "inputBinding" in port or mention.search(command)
        followed = block and mention.search(str(block.content.get("cudaDeviceCountMin")))
        if _COUNT_INPUT.search(key) and reaches and not followed:
            value = port.get("default") if inputs.get(key) is None else inputs[key]
            count = value if re.fullmatch("[0-9]+", str(value)) else "N"
            return printable(
                f"{name} may get {request.count_min} to {request.count_max} GPUs, but takes its "
                f"count from the input {key}, so it fails when it gets fewer. Give it that many "
                f"with --for-step {shlex.quote(f'{name}:gpus={count}')}."
            )
    return None


def note_sighting(tool: GpuTool, count: int) -> None:
    """Remember, for `plan`, that a tool used GPUs without asking."""
    with contextlib.suppress(OSError):
        make_folder(str(_sighting(tool).parent))
        _sighting(tool).write_text(str(count))


def sighting_warning(tool: GpuTool, name: str, need: Need) -> str | None:
    """Return a warning if an earlier run saw the tool use a GPU, and it still asks for none."""
    try:
        count = 0 if need.gpu else int(_sighting(tool).read_text())
    except (OSError, ValueError):
        return None
    return unasked_gpu_warning(name, count) if count else None


def _sighting(tool: GpuTool) -> Path:
    command = json.dumps([tool.tool.get(key) for key in ("baseCommand", "arguments")], default=str)
    source = re.sub(r"#.*|^_:.*", "", tool.tool["id"])  # an embedded tool's id may be random
    return Path(
        user_state(), "seen-on-gpus", hashlib.sha256(f"{source} {command}".encode()).hexdigest()
    )
