"""Listing a workflow's tools before anything runs, and checking that each of them can run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.process import Process, shortname
from cwltool.utils import aslist
from cwltool.workflow import Workflow

from cwl_cuda.backends.base import Backend, Preview
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.request.blocks import UNKNOWN
from cwl_cuda.request.dialects import CUDA, PLACEMENT, Kind
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl.documents.declarations import Checker, blocks_in, take_blocks
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.objects import paths_in

_JOB_REQUIREMENTS = "https://w3id.org/cwl/cwl#requirements"
_EMPTY = "its scatter is empty, as it is"


@dataclass(frozen=True)
class LeafProcess:
    """A process that is not a workflow, at one place in the document."""

    name: str  # outer/inner
    process: Process
    unless: str | None = None  # the condition under which it does not run, for a message
    inputs: Mapping[str, Any] | None = None  # with UNKNOWN for those that other steps make

    @property
    def conditional(self) -> bool:
        """Whether it may not run."""
        return self.unless is not None


def leaf_processes(
    process: Process,
    inputs: Mapping[str, Any] | None = None,
    name: str = "",
    unless: str | None = None,
) -> Iterator[LeafProcess]:
    """Yield the processes that are not workflows, in the document's order.

    `inputs` holds those of the process's inputs that are known before the run.
    """
    if isinstance(process, Workflow):
        known = _known_inputs(process, inputs)
        # cwltool shuffles the steps, and Schema Salad sorts those in a mapping by name.
        places = {
            step["id"]: (step.lc.line or 0, step.lc.col or 0) for step in process.tool["steps"]
        }
        for step in sorted(process.steps, key=lambda step: (places[step.id], step.id)):
            path = f"{name}/{shortname(step.id)}".lstrip("/")
            given, why = _step_inputs(step, known)
            yield from leaf_processes(step.embedded_tool, given, path, unless or why)
    elif generator := getattr(process, "embedded_tool", None):
        yield from leaf_processes(generator, inputs, name, unless)
    else:
        yield LeafProcess(name or shortname(process.tool["id"]), process, unless, inputs)


def _known_inputs(workflow: Workflow, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    known = {}
    for port in workflow.tool["inputs"] if inputs is not None else ():
        value = (inputs or {}).get(shortname(port["id"]))
        known[port["id"]] = port.get("default") if value is None else value
    return known


def _step_inputs(step: Any, known: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return a step's inputs, with UNKNOWN for those to come, and why it may not run."""
    scattered = aslist(step.tool.get("scatter", []))
    given, unless = {}, "its `when` is false" if "when" in step.tool else None
    for port in step.tool["inputs"]:
        source = port.get("source")
        value = known.get(source, UNKNOWN) if isinstance(source, str) else source and UNKNOWN
        value = port.get("default") if value is None else value
        if port["id"] in scattered and not (value and isinstance(value, list)):
            unless = unless or (_EMPTY if value == [] else "its scatter is empty")
        given[shortname(port["id"])] = (
            UNKNOWN if port["id"] in scattered or "valueFrom" in port else value
        )
    return given, unless


def _adopt_late_blocks(process: Process) -> None:
    """Give the tools the GPU blocks that --single-process adds. A tool's own blocks win."""
    late = [*blocks_in(process.hints, False), *blocks_in(process.requirements, True)]
    for tool in (leaf.process for leaf in leaf_processes(process)):
        take_blocks(tool.requirements, tool.hints)
        if isinstance(tool, GpuTool):
            known = {block.where for block in tool.declared}
            added = [block for block in late if block.where not in known]
            tool.declared = sorted(added + tool.declared, key=lambda block: block.required)


def adopt_job_requirements(process: Process, job_order: Any) -> Any:
    """Give the tools the GPU blocks of `cwl:requirements`, and return the job order without them.

    They count as the top process's own. cwltool would not pass them on to a workflow's steps.
    """
    _adopt_late_blocks(process)
    entries = job_order.get(_JOB_REQUIREMENTS, [])
    if isinstance(entries, Mapping):
        entries = [{**(fields or {}), "class": name} for name, fields in entries.items()]
    declared: Any = process.metadata.get("$namespaces", {})
    # The job file's warnings were given when it was fetched.
    Checker(quiet=True).normalize(entries, True, {**declared, **job_order.get("$namespaces", {})})
    given = blocks_in(entries, True)
    kinds = {block.kind for block in given}
    replaced = {b.where for b in blocks_in(process.requirements, True) if b.kind in kinds}
    for tool in (
        leaf.process for leaf in leaf_processes(process) if isinstance(leaf.process, GpuTool)
    ):
        own = [block for block in tool.declared if block.where not in replaced]
        # A stable sort: hints, then these, then the requirements that are nearer to the tool.
        ordered = own + given if tool is process else given + own
        tool.blocks = sorted(ordered, key=lambda block: block.required)
    if _JOB_REQUIREMENTS not in job_order:
        return job_order
    others = [entry for entry in entries if entry["class"] not in (CUDA, PLACEMENT)]
    return {**job_order, _JOB_REQUIREMENTS: others}


def warn_of_idle_placements(process: Process) -> None:
    """Warn of each gpu:Placement that applies to no tool with a CUDARequirement."""
    used: dict[str, bool] = {}
    for tool in (
        leaf.process for leaf in leaf_processes(process) if isinstance(leaf.process, GpuTool)
    ):
        if placement := tool.block(Kind.PLACEMENT):
            used[placement.where] = used.get(placement.where) or tool.asks_for_gpu
    for where in (where for where, is_used in used.items() if not is_used):
        logger.warning(
            "%s: gpu:Placement asks for no GPU by itself. Add %s.", where, Kind.CUDA.value
        )


def preview(
    process: Process,
    job_order: Any,
    needs: NeedEvaluator,
    context: RuntimeContext,
    sheet_paths: Iterable[str],
    folders: Sequence[str],
) -> Preview:
    """Return the needs of the tools that may run, and the inputs that are known already."""
    by_name, paths = {}, {*sheet_paths, *paths_in(job_order)}
    for leaf in leaf_processes(process, job_order):
        if isinstance(tool := leaf.process, GpuTool) and leaf.unless != _EMPTY:
            by_name[leaf.name] = needs.before_run(tool, context)
            given = leaf.inputs or {}
            for name, port in tool.input_ports.items():
                paths |= paths_in(port.get("default") if given.get(name) is None else given[name])
            paths |= paths_in(tool.get_requirement("InitialWorkDirRequirement")[0])
    store, folders = context.secret_store, [*folders, *filter(None, [context.log_dir])]
    return Preview(
        needs=by_name, paths=paths, folders=folders, has_secrets=bool(store and store.secrets)
    )


def check_before_run(
    process: Process,
    job_order: Any,
    needs: NeedEvaluator,
    backend: Backend,
    context: RuntimeContext,
    may_be_cached: bool,
) -> None:
    """Refuse a workflow with a step that can never run. A lone tool is checked as it is queued."""
    refusals = []
    for leaf in leaf_processes(process, job_order):
        if (
            isinstance(leaf.process, GpuTool)
            and leaf.process is not process
            and leaf.unless != _EMPTY
        ):
            need = needs.before_run(leaf.process, context)
            fit = backend.assess(need)
            if fit.refused:
                message = refusal(f"step {leaf.name}", need, fit.problem)
                if leaf.conditional or may_be_cached:
                    reason = leaf.unless or "its result is cached"
                    logger.warning("Unless %s, this run will fail: %s", reason, message)
                else:
                    refusals.append(message)
    if refusals:
        raise CwlCudaError("\n".join([*refusals, "No step has been run."]))


def refusal(subject: str, need: Need, problem: str | None) -> str:
    """Return the message for a step that cannot run.

    The problem gets its own line, because cwltool wraps a line that starts with a file position.
    """
    return f"{f'{need.gpu.where}: ' if need.gpu else ''}{subject} cannot run:\n{problem}"
