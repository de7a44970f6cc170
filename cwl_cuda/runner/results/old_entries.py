"""Results in cwltool's own layout, which plain cwltool and release 0d69b59 wrote.

cwltool's key leaves out much that a job can depend on. Such an entry is used only for a job in
which nothing is left out. It is never changed or removed.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cwltool.process import shortname
from cwltool.utils import aslist

from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.objects import file_objects, is_file_object, is_literal, local_path
from cwl_cuda.runner.cwl.shims.deferred_tool import OLD_KEY_HAS_PRESERVED_VARIABLES, STATUS_SUFFIX
from cwl_cuda.runner.results.key import Job
from cwl_cuda.runner.results.store import list_names
from cwl_cuda.runner.tasks.task import Task

# cwltool's key holds these as they are written, with their expressions not evaluated.
_UNEVALUATED = ("InitialWorkDirRequirement", "EnvVarRequirement", "NetworkAccess")
_REFERENCE = re.compile(r"""\binputs\b(?:\.(\w+)|\[\\*['"]([\w-]+)\\*['"]\])?""")
_RESOURCE = re.compile(r"\bruntime\b(?!\.(?:outdir|tmpdir|cudaDeviceCount)\b)")


def has_old_entries(cachedir: str) -> bool:
    """Tell whether it is worth working out old keys."""
    return any(name.endswith(STATUS_SUFFIX) for name in list_names(cachedir))


def find_old_entry(cachedir: str, key: str, job: Job) -> tuple[str, float] | None:
    """Return the folder of the successful entry under cwltool's key, and when it was made."""
    if job.gpus is not None:
        salted = f"{key} {job.gpus}{' simulated' if job.simulated and job.gpus else ''}"
        key = hashlib.sha256(salted.encode()).hexdigest()[:32]
    # An entry whose runner was killed was marked, and made again in `2/KEY`, then `3/KEY`.
    for place in itertools.count(1):
        folder = os.path.join(cachedir, str(place) if place > 1 else "", key)
        try:
            with open(folder + STATUS_SUFFIX, "rb") as file:
                status, made = file.read(20), os.fstat(file.fileno()).st_mtime
        except OSError:
            return None
        if status != b"abandoned":
            break
    return (folder, made) if status == b"success" and os.path.isdir(folder) else None


def left_out(task: Task, job: Job) -> str | None:
    """Name something that the job depends on and cwltool's key leaves out, if there is any."""
    tool, context = task.tool, task.context
    inputs = list(file_objects(job.inputs))
    locations = {item["location"] for item in inputs}
    # Staging may have renamed the job's inputs, but cwltool's key has them by their given names.
    on_disk = {item["location"]: os.path.basename(local_path(item) or "") for item in inputs}
    given = {item.get("location"): item.get("basename") for item in file_objects(task.job_order)}
    names = {location: given.get(location) or name for location, name in on_disk.items()}
    staged = [item for item in file_objects(list(job.staged)) if not is_literal(item)]
    preserved = context.preserve_environment and not OLD_KEY_HAS_PRESERVED_VARIABLES
    reasons = {
        "a folder's contents": any(item["class"] == "Directory" for item in inputs + staged),
        "the contents of a File literal or a URL": not all(map(local_path, inputs)),
        "which of two files of one name is which": len(set(names.values())) < len(names),
        "the new name of an input file": names != on_disk,
        "the contents of a staged file": any(item["location"] not in locations for item in staged),
        "the value of a secret": context.secret_store
        and context.secret_store.has_secret(dict(job.inputs)),
        "the engine's arguments": job.image and job.engine_args,
        "the prologue": job.prologue,
        "preserved variables": preserved or context.preserve_entire_environment,
        "the number of MPI processes": job.mpi_processes,
        "the software packages": job.software,
        "the exit code": any(tool.tool.get("successCodes", ())),
        "the input object's requirements": _has_late_requirements(tool),
    }
    found = (reason for reason, applies in reasons.items() if applies)
    return next(itertools.chain(found, _hidden_in_expressions(tool, job)), None)


def _has_late_requirements(tool: GpuTool) -> bool:
    written = [*tool.original_requirements, *tool.original_hints]
    names = ("InitialWorkDirRequirement", "NetworkAccess", "ShellCommandRequirement")
    return any((r := tool.get_requirement(name)[0]) and r not in written for name in names)


def _hidden_in_expressions(tool: GpuTool, job: Job) -> Iterator[str]:
    """Yield what reaches the tool through an expression that cwltool's key does not evaluate."""
    parts = [tool.tool.get(name) for name in ("stdin", "stdout", "stderr")]
    parts += [tool.get_requirement(name)[0] for name in _UNEVALUATED]
    expressions = [text for text in _strings(parts) if "$(" in text or "${" in text]
    if not expressions:
        return
    library = (tool.get_requirement("InlineJavascriptRequirement")[0] or {}).get("expressionLib")
    if library:
        yield "the code in expressionLib"
    text = json.dumps(expressions)
    if _RESOURCE.search(text):
        yield "the cores or the RAM that the tool is told of"
    for match in _REFERENCE.finditer(text):
        name = match[1] or match[2]
        if not (name and _is_in_old_key(name, tool, job)):
            yield f"the input {name}" if name else "the inputs of an expression"


def _is_in_old_key(name: str, tool: GpuTool, job: Job) -> bool:
    """Tell whether cwltool's key settles an input's value, by its files or its command line."""
    value = job.inputs.get(name)
    port = next((port for port in tool.tool["inputs"] if shortname(port["id"]) == name), None)
    if port is None or value is None:
        return False
    is_optional = "null" in aslist(port["type"])
    if is_file_object(value):
        with_files = [each for each in job.inputs.values() if any(file_objects(each))]
        if len(with_files) == 1 and not is_optional:
            return True
    elif isinstance(value, Mapping | list):
        return False
    binding = port.get("inputBinding")
    if binding is not None and "valueFrom" not in binding:
        return bool(binding.get("prefix")) or not (is_optional or isinstance(value, bool))
    whole = (f"$(inputs.{name})", f"$(inputs.{name}.path)")
    arguments = tool.tool.get("arguments", ())
    given = (each.get("valueFrom") if isinstance(each, Mapping) else each for each in arguments)
    return any(each in whole for each in given) and not (is_optional or isinstance(value, bool))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
