"""cwltool's tools and workflows, extended to hand their work to our executor."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Generator, Iterable
from typing import Any, Protocol, cast

from cwltool.builder import Builder
from cwltool.context import LoadingContext, RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.process import shortname
from cwltool.utils import aslist
from cwltool.workflow import Workflow, WorkflowStep
from cwltool.workflow_job import WorkflowJob
from ruamel.yaml.comments import CommentedMap

from cwl_cuda.request.blocks import Block
from cwl_cuda.request.dialects import Kind
from cwl_cuda.runner.cwl.documents.declarations import take_blocks
from cwl_cuda.runner.cwl.documents.outputs import missing
from cwl_cuda.runner.cwl.shims.context import receiver_of, scattered_inputs, set_scattered_inputs
from cwl_cuda.runner.cwl.shims.deferred_tool import Callback, DeferredTool, Resources


class JobReceiver(Protocol):
    """The executor, as a tool sees it. What these return is yielded to cwltool's workflow."""

    def receive_tool(
        self, tool: GpuTool, job_order: Any, callback: Callback, context: RuntimeContext
    ) -> Iterable[Any]:
        """Take a tool with its inputs."""

    def receive_workflow(self, job: Any) -> Iterable[Any]:
        """Take the job that marks a workflow's start."""


def _receiver(context: RuntimeContext) -> JobReceiver | None:
    return cast(JobReceiver | None, receiver_of(context))


class GpuTool(DeferredTool):
    """A CommandLineTool that hides its GPU blocks from cwltool, and is run by our executor."""

    def __init__(self, toolpath_object: CommentedMap, loadingContext: LoadingContext) -> None:
        super().__init__(toolpath_object, loadingContext)
        self.declared = take_blocks(self.requirements, self.hints)
        self.blocks = self.declared  # also those of the job file, once a run has begun
        self.changes: dict[str, Any] = {}  # by --for-step and the site file
        self.place = shortname(self.tool["id"])  # its name in `plan`, once a run has begun

    @property
    def asks_for_gpu(self) -> bool:
        """Whether it has a GPU request. The request's count may still evaluate to 0."""
        return self.block(Kind.CUDA) is not None or any(self.changes.get("gpus", ()))

    @functools.cached_property
    def may_update_in_place(self) -> bool:
        """Whether it has InplaceUpdateRequirement, in cwltool's spelling or the standard's."""
        found = (each for each in self.requirements + self.hints if each.get("inplaceUpdate"))
        return any(str(each["class"]).endswith("InplaceUpdateRequirement") for each in found)

    @property
    def may_change_inputs(self) -> bool:
        """Whether it may change an input: it updates in place, and stages something as writable."""
        staging = json.dumps(self.get_requirement("InitialWorkDirRequirement")[0], default=str)
        return self.may_update_in_place and "writable" in staging

    @functools.cached_property
    def may_read_gpu_count(self) -> bool:
        """Whether any expression might read `runtime.cudaDeviceCount`."""
        text = json.dumps([self.tool, self.requirements, self.hints], default=str)
        return bool(re.search(r"\bruntime\b(?!\.(?:outdir|tmpdir|cores|ram))", text))

    @functools.cached_property
    def input_ports(self) -> dict[str, Any]:
        """Its declared inputs, by their short names."""
        return {shortname(port["id"]): port for port in self.tool["inputs"]}

    @property
    def allows_reuse(self) -> bool:
        """Whether WorkReuse allows a cached result. A tool that forbids it has side effects."""
        return bool((self.get_requirement("WorkReuse")[0] or {}).get("enableReuse", True))

    def block(self, kind: Kind) -> Block | None:
        """Return the block of this kind that applies."""
        return next((block for block in reversed(self.blocks) if block.kind is kind), None)

    def job(
        self, job_order: Any, output_callbacks: Callback, runtimeContext: RuntimeContext
    ) -> Generator[Any, None, None]:
        """Hand the tool and its inputs to the executor."""
        if receiver := _receiver(runtimeContext):
            yield from receiver.receive_tool(self, job_order, output_callbacks, runtimeContext)
        elif runtimeContext.validate_only or not self.asks_for_gpu:
            yield from super().job(job_order, output_callbacks, runtimeContext)
        else:
            raise WorkflowException("This tool asks for GPUs: run it with cwl_cuda.GpuExecutor.")

    def default_resources(self, builder: Builder, context: RuntimeContext) -> Resources:
        """Return what `$(runtime)` holds under --validate."""
        counted = {"cudaDeviceCount": 1} if self.asks_for_gpu else {}
        return super().default_resources(builder, context) | counted


class _ScatteredStep(WorkflowStep):
    """A step that notes, in each job's context, which of the scatter's values the job has."""

    @functools.cached_property
    def _ports(self) -> list[tuple[str, str]]:
        return [(port, shortname(port)) for port in aslist(self.tool["scatter"])]

    def job(
        self, job_order: Any, output_callbacks: Callback, runtimeContext: RuntimeContext
    ) -> Generator[Any, None, None]:
        noted = dict(scattered_inputs(runtimeContext))
        for port, name in self._ports:
            noted[f"{shortname(self.id)}/{name}" if name in noted else name] = job_order.get(port)
        set_scattered_inputs(runtimeContext, noted)  # cwltool has copied the context for this job

        def mark_missing(outputs: Any, status: str) -> None:
            if status not in ("success", "skipped") and _receiver(runtimeContext):
                for port in (port["id"] for port in self.tool["outputs"]):
                    if outputs.get(port) is None:
                        outputs[port] = missing(self.embedded_tool, shortname(port), noted)
            output_callbacks(outputs, status)

        return super().job(job_order, mark_missing, runtimeContext)


class GpuWorkflow(Workflow):
    """A Workflow that reports its start to the executor, and does not yield it.

    A scatter around the workflow would begin its pass again after each yield.
    """

    def make_workflow_step(self, toolpath_object: Any, *args: Any, **kwargs: Any) -> WorkflowStep:
        """Return the step."""
        kind = _ScatteredStep if "scatter" in toolpath_object else WorkflowStep
        return kind(toolpath_object, *args, **kwargs)

    def job(
        self, job_order: Any, output_callbacks: Callback, runtimeContext: RuntimeContext
    ) -> Generator[Any, None, None]:
        """Run cwltool's workflow, and yield everything except the job that marks its start."""
        receiver = _receiver(runtimeContext)
        for job in super().job(job_order, output_callbacks, runtimeContext):
            own = isinstance(job, WorkflowJob) and job.workflow is self
            yield from receiver.receive_workflow(job) if receiver and own else [job]
