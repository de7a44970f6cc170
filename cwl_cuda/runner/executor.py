"""The executor that takes the place of cwltool's two."""

from __future__ import annotations

import contextlib
import logging
import signal
from collections.abc import Mapping
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.executors import JobExecutor, SingleJobExecutor
from cwltool.loghandler import _logger
from cwltool.process import Process
from cwltool.workflow import Workflow

from cwl_cuda.backends.base import load_backend
from cwl_cuda.backends.stop import on_signals
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import check_writable
from cwl_cuda.base.log import logger
from cwl_cuda.base.settings import Settings
from cwl_cuda.runner.cwl.documents.loading import require_loaded_here
from cwl_cuda.runner.cwl.documents.outputs import expected_outputs
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.driver import WorkflowDriver
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.overrides import change_steps
from cwl_cuda.runner.cwl.survey import (
    adopt_job_requirements,
    check_before_run,
    leaf_processes,
    warn_of_idle_placements,
)
from cwl_cuda.runner.cwl.workspace import open_workspace
from cwl_cuda.runner.reporting.progress import ProgressDisplay
from cwl_cuda.runner.reporting.reporter import Reporter
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.handouts import Handouts
from cwl_cuda.runner.results.outputs import RunOutputs
from cwl_cuda.runner.tasks.lifecycle import Run
from cwl_cuda.runner.tasks.loop import MainLoop

_LONG_LIST = 100


class GpuExecutor(JobExecutor):
    """Runs a process that was loaded with `cwl_cuda.loading_context`.

    `settings` defaults to the environment's and the site files'. `parallel` and `max_cores`
    are --parallel and --parallel-max.
    """

    def __init__(
        self, settings: Settings | None = None, *, parallel: bool = False, max_cores: int = 0
    ) -> None:
        super().__init__()
        self._settings = settings or Settings.load()
        self._parallel = parallel
        self._max_cores = max_cores
        self._folders: list[str] = []
        self._reporter: Reporter | None = None
        self._outputs: RunOutputs
        self._cache: Cache | None = None

    def execute(
        self,
        process: Process,
        job_order_object: Any,
        runtime_context: RuntimeContext,
        logger: logging.Logger = _logger,
    ) -> tuple[Any, str]:
        """Run the process, and return its outputs and its status."""
        with as_workflow_errors():
            for leaf in leaf_processes(process):
                require_loaded_here(leaf.process)
            job_order = adopt_job_requirements(process, _unwrap_long_lists(job_order_object))
            change_steps(process, self._settings)
            warn_of_idle_placements(process)
            with open_workspace(runtime_context) as workspace:
                context, self._folders = workspace.context, workspace.roots
                if context.validate_only:
                    return SingleJobExecutor().execute(process, job_order, context, logger)
                self._outputs = RunOutputs(expected_outputs(process), workspace)
                self._reporter = self._cache = None
                self.output_dirs = set()
                context = context.copy()
                context.outdir = None  # so that cwltool leaves the delivery to us
                status = None
                try:
                    outputs, status = super().execute(process, job_order, context, logger)
                finally:
                    kept = None if status == "success" else self._outputs.keep_the_rest()
                    if self._cache:
                        self._cache.close()
                    if self._reporter:
                        self._reporter.conclude(kept)
                return outputs, status

    def run_jobs(
        self,
        process: Process,
        job_order_object: Any,
        logger: logging.Logger,
        runtime_context: RuntimeContext,
    ) -> None:
        """Check the process, and run its steps."""
        settings, context = self._settings, runtime_context
        if settings.gpu_report:
            check_writable(settings.gpu_report, "run report")
        backend = load_backend(settings, parallel=self._parallel, max_cores=self._max_cores)
        needs = NeedEvaluator(settings)
        driver = WorkflowDriver(
            process,
            job_order_object,
            self.output_callback,
            context,
            parallel=self._parallel,
            on_failure=backend.drain,
        )
        lone = not isinstance(process, Workflow)
        self._reporter = reporter = Reporter(driver.name, context, settings, lone=lone)
        if context.cachedir:
            tools = (leaf.process for leaf in leaf_processes(process))
            copies = any(isinstance(tool, GpuTool) and tool.may_change_inputs for tool in tools)
            handouts = Handouts(context.tmp_outdir_prefix, copies=copies)
            self._cache = Cache(context.cachedir, backend, handouts)
        run = Run(
            backend=backend,
            driver=driver,
            needs=needs,
            cache=self._cache,
            observer=reporter,
            finished=self._outputs.finished,
        )
        loop = MainLoop(run, ProgressDisplay(backend, driver, reporter))
        if settings.simulate:
            logger.info("The GPUs are simulated (%s): steps run here, unbound.", settings.simulate)
        with on_signals(loop.interrupt):
            try:
                with contextlib.closing(backend):
                    check_before_run(process, job_order_object, needs, backend, context)
                    backend.cachedir = context.cachedir
                    backend.open([*self._folders, *filter(None, [context.cachedir])])
                    loop.run()
            except Exception:
                if not loop.signal:  # else it is only the noise of being interrupted
                    raise
            finally:
                status = self.final_status[0] if self.final_status else "permanentFail"
                try:
                    reporter.close("interrupted" if loop.signal else status, backend)
                except CwlCudaError as error:  # the outputs matter more than the report
                    logger.error("%s", error)
        if loop.signal:
            _pass_on(loop.signal)
        self._deliver(loop.error)

    def _deliver(self, error: BaseException | None) -> None:
        """Deliver the outputs that there are, and only then raise any error of the run."""
        if self.final_output and (outputs := self.final_output[0]) is not None:
            checksums = self._cache.checksums if self._cache else None
            failed = self.final_status[0] != "success"
            self.final_output[0] = self._outputs.deliver(dict(outputs), failed, checksums)
            if error and self._outputs.delivered_any:
                logger.warning("The outputs that were finished are in %s.", self._outputs.outdir)
        if isinstance(error, WorkflowException | CwlCudaError | SystemExit):
            raise error
        if error:
            raise WorkflowException(str(error)) from error


def _pass_on(number: int) -> None:
    """End as the signal would have ended the caller, but by an exception, so that it cleans up."""
    logger.error("Stopped by %s.", signal.Signals(number).name)
    handler = signal.getsignal(number)
    if callable(handler):
        handler(number, None)
    raise SystemExit(128 + number)


def _unwrap_long_lists(value: Any) -> Any:
    """Make long lists plain. Copying one of ruamel.yaml's costs the square of its length.

    Short ones keep their line numbers, for cwltool's errors.
    """
    if isinstance(value, list):
        items = [_unwrap_long_lists(item) for item in value]
        changed = any(new is not old for new, old in zip(items, value, strict=True))
        return items if changed or len(items) > _LONG_LIST else value
    if isinstance(value, Mapping):
        pairs = {key: _unwrap_long_lists(item) for key, item in value.items()}
        return pairs if any(pairs[key] is not value[key] for key in pairs) else value
    return value
