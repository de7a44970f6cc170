"""cwltool's tools and workflows, extended to hand their work to our executor."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from cwltool.builder import Builder
from cwltool.command_line_tool import CommandLineTool
from cwltool.context import LoadingContext, RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.job import JobBase
from cwltool.process import Process
from cwltool.workflow import Workflow
from cwltool.workflow_job import WorkflowJob
from ruamel.yaml.comments import CommentedMap

from cwl_cuda.request.blocks import Block
from cwl_cuda.request.dialects import Kind
from cwl_cuda.runner.declarations import take_blocks
from cwl_cuda.runner.jobs import routed
from cwl_cuda.runner.task import Callback, Task, intake_of

Resources = dict[str, int | float]
_SETTLE = "cwl_cuda_settle"


class GpuTool(CommandLineTool):
    """A CommandLineTool that keeps its GPU blocks from cwltool."""

    def __init__(self, toolpath_object: CommentedMap, loadingContext: LoadingContext) -> None:
        super().__init__(toolpath_object, loadingContext)
        self.declared = take_blocks(self.requirements, self.hints)
        self.blocks = self.declared  # with those of the run's input object

    def block(self, kind: Kind) -> Block | None:
        """Return the block of this kind that applies."""
        return next((block for block in reversed(self.blocks) if block.kind is kind), None)

    def job(
        self, job_order: Any, output_callbacks: Callback, runtimeContext: RuntimeContext
    ) -> Generator[Any, None, None]:
        """Hand a task to the executor."""
        if intake := intake_of(runtimeContext):
            yield from intake.accept(Task(self, job_order, output_callbacks, runtimeContext))
        elif runtimeContext.validate_only or not self.block(Kind.CUDA):
            yield from super().job(job_order, output_callbacks, runtimeContext)
        else:
            raise WorkflowException("This tool asks for GPUs: run it with cwl_cuda.GpuExecutor.")

    def make_job(self, job_order: Any, callback: Callback, context: RuntimeContext) -> Any:
        """Return cwltool's job, for a context that `settled` made."""
        return next(super().job(job_order, callback, context))

    def builder(self, job_order: Any, context: RuntimeContext) -> Builder:
        """Return a builder to evaluate expressions with. It makes no folder."""
        context = settled(context, lambda _: {})
        context.outdir, context.tmpdir, context.stagedir = "/out", "/tmp", "/stage"
        return self._init_job(job_order, context)

    def requested(self, builder: Any, context: RuntimeContext) -> Resources:
        """Return ResourceRequirement's Min and Max values, with cwltool's defaults."""
        context = context.copy()
        context.select_resources = lambda request, _: request
        return Process.evalResources(self, builder, context)

    def evalResources(self, builder: Builder, runtimeContext: RuntimeContext) -> Resources:
        """Return what `$(runtime)` holds."""
        if settle := getattr(runtimeContext, _SETTLE, None):
            return dict(settle(builder))
        counted = {"cudaDeviceCount": 1} if self.block(Kind.CUDA) else {}  # under --validate
        return super().evalResources(builder, runtimeContext) | counted

    def make_job_runner(self, runtimeContext: RuntimeContext) -> type[JobBase]:
        """Return cwltool's class for the engine, made to run through a back end."""
        plain = super().make_job_runner(runtimeContext)
        return routed(plain) if intake_of(runtimeContext) else plain


def settled(context: RuntimeContext, resources: Callable[[Builder], Resources]) -> RuntimeContext:
    """Return a copy of a context in which a job's builder gets these resources."""
    context = context.copy()
    setattr(context, _SETTLE, resources)
    return context


class GpuWorkflow(Workflow):
    """A Workflow whose start does not make a scatter around it begin its pass again."""

    def job(
        self, job_order: Any, output_callbacks: Callback, runtimeContext: RuntimeContext
    ) -> Generator[Any, None, None]:
        """Hand the start to the executor, and pass all else on."""
        intake = intake_of(runtimeContext)
        for job in super().job(job_order, output_callbacks, runtimeContext):
            own = isinstance(job, WorkflowJob) and job.workflow is self
            yield from intake.accept_workflow(job) if intake and own else [job]
