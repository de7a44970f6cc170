"""What is known of a run's process as a whole. Under --samples, all samples share it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.process import Process, shortname
from cwltool.workflow import Workflow

from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.shims.provenance import Provenance
from cwl_cuda.runner.cwl.stages import Stages
from cwl_cuda.runner.cwl.step_names import StepNames
from cwl_cuda.runner.cwl.survey import leaf_processes

_VARYING = {"scatter", "when", "loop"}


class Outline:
    """A process, with the names, the order and the provenance of its steps."""

    def __init__(self, process: Process, job_order: Any, context: RuntimeContext) -> None:
        self.process, self.context = process, context
        self.name = shortname(process.tool["id"])
        self.is_lone_tool = not isinstance(process, Workflow)
        self.keeps_going = context.on_error == "continue"
        leaves = (leaf.process for leaf in leaf_processes(process))
        self.tools = [tool for tool in leaves if isinstance(tool, GpuTool)]
        self.names = StepNames([tool.place for tool in self.tools])
        self.stages = Stages(process)
        self.provenance = Provenance(process, job_order, context)
        self.expected: Counter[GpuTool] = Counter()  # how many steps of each are sure to come
        self.uncertain = set(_uncertain_processes(process))


def certain_tools(process: Process) -> Iterator[GpuTool]:
    """Yield the tools that run exactly once whenever the process succeeds."""
    if isinstance(process, GpuTool):
        yield process
    for step in process.steps if isinstance(process, Workflow) else ():
        if not step.tool.keys() & _VARYING:
            yield from certain_tools(step.embedded_tool)


def _uncertain_processes(process: Process) -> Iterator[Process]:
    """Yield the processes of the steps that may run any number of times, at every depth."""
    for step in process.steps if isinstance(process, Workflow) else ():
        if step.tool.keys() & _VARYING:
            yield step.embedded_tool
        yield from _uncertain_processes(step.embedded_tool)
