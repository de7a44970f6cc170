"""An executor that runs nothing, and notes what each step would need."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.executors import NoopJobExecutor
from cwltool.process import Process, shortname

from cwl_cuda.base.settings import Settings
from cwl_cuda.request.model import Need
from cwl_cuda.runner.cwl.chains import Barrier, find_barriers
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.outline import why_no_streaming
from cwl_cuda.runner.cwl.overrides import change_steps, count_warning, with_count_of_input
from cwl_cuda.runner.cwl.sightings import Sightings
from cwl_cuda.runner.cwl.survey import (
    adopt_job_requirements,
    leaf_processes,
    warn_of_idle_placements,
)


@dataclass(frozen=True)
class PlannedStep:
    """A step and its need. The need is None if the runner itself runs it, as for an expression."""

    name: str
    need: Need | None
    conditional: bool
    changes: Mapping[str, str]  # by --for-step and the site file
    warnings: Sequence[str]


class Planner(NoopJobExecutor):
    """Lists in `steps` what each of a process's tools would need.

    `prepare` is given the process, its job order and the context first, and may raise.
    """

    def __init__(self, settings: Settings, prepare: Callable[[Process, Any, Any], None]) -> None:
        super().__init__()
        self.barriers: list[Barrier] = []
        self._prepare = prepare
        self.steps: list[PlannedStep] | None = None
        self._settings = settings
        self._needs = NeedEvaluator(settings)

    def execute(
        self,
        process: Process,
        job_order_object: Any,
        runtime_context: RuntimeContext,
        logger: logging.Logger | None = None,
    ) -> tuple[Any, str]:
        """Fill in `steps`. Nothing is run."""
        with as_workflow_errors():
            job_order = adopt_job_requirements(process, job_order_object)
            changes = change_steps(process, self._settings)
            warn_of_idle_placements(process)
            self._prepare(process, job_order, runtime_context)
            tools = (leaf.process for leaf in leaf_processes(process))
            gpu_tools = (tool for tool in tools if isinstance(tool, GpuTool))
            self.barriers = find_barriers(process, why_no_streaming(gpu_tools, self._settings))
            self.steps = []
            for leaf in leaf_processes(process, job_order):
                need, warnings = None, []
                if isinstance(leaf.process, GpuTool):
                    need = self._needs.before_run(leaf.process, runtime_context)
                    if leaf.process is process and _has_its_inputs(process, job_order):
                        need = self._needs.with_inputs(leaf.process, job_order, runtime_context)
                    need = with_count_of_input(leaf.process, need, leaf.inputs or {})
                    warnings = [
                        count_warning(leaf.process, leaf.name, need, leaf.inputs or {}),
                        Sightings().warning(leaf.process, leaf.name, need),
                    ]
                own, said = changes.get(leaf.name, {}), list(filter(None, warnings))
                self.steps.append(PlannedStep(leaf.name, need, leaf.conditional, own, said))
        return None, "success"


def _has_its_inputs(process: Process, job_order: Any) -> bool:
    def is_optional(kind: Any) -> bool:
        return "null" in (kind if isinstance(kind, list) else [kind])

    return all(
        job_order.get(shortname(port["id"])) is not None
        or "default" in port
        or is_optional(port["type"])
        for port in process.tool["inputs"]
    )
