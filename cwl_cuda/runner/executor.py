"""The executor that takes the place of cwltool's two."""

from __future__ import annotations

import contextlib
import logging
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.executors import JobExecutor, SingleJobExecutor
from cwltool.loghandler import _logger
from cwltool.process import Process

from cwl_cuda.backends.base import Backend, load_backend
from cwl_cuda.backends.stop import on_signals
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import check_writable, write_atomically
from cwl_cuda.base.log import logger
from cwl_cuda.base.settings import Settings
from cwl_cuda.report.page import render_page
from cwl_cuda.runner.cwl.documents.loading import require_loaded_here
from cwl_cuda.runner.cwl.documents.outputs import expected_outputs
from cwl_cuda.runner.cwl.driver import WorkflowDriver
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.outline import Outline
from cwl_cuda.runner.cwl.overrides import change_steps
from cwl_cuda.runner.cwl.survey import (
    adopt_job_requirements,
    check_before_run,
    leaf_processes,
    preview,
    warn_of_idle_placements,
)
from cwl_cuda.runner.cwl.tool_cache import open_tool_cache
from cwl_cuda.runner.cwl.workspace import open_workspace
from cwl_cuda.runner.reporting.progress import ProgressDisplay
from cwl_cuda.runner.reporting.reporter import Reporter
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.handouts import Handouts
from cwl_cuda.runner.results.outputs import RunOutputs
from cwl_cuda.runner.samples.cohort import Cohort
from cwl_cuda.runner.samples.loading import SampleRun, load_samples, with_default_cache
from cwl_cuda.runner.samples.results import SampleResults
from cwl_cuda.runner.tasks.driver import Driver
from cwl_cuda.runner.tasks.loop import MainLoop
from cwl_cuda.runner.tasks.run import Run
from cwl_cuda.runner.tasks.states import TaskTable

_LONG_LIST = 100


class GpuExecutor(JobExecutor):
    """Runs a process that was loaded with `cwl_cuda.loading_context`.

    `settings` defaults to the environment's and the site files'. `parallel` and `max_cores`
    are --parallel and --parallel-max. With `settings.samples`, the outputs are by sample.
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
        self._sheet: SampleRun | None = None
        self._may_be_cached = False

    def execute(
        self,
        process: Process,
        job_order_object: Any,
        runtime_context: RuntimeContext,
        logger: logging.Logger = _logger,
    ) -> tuple[Any, str]:
        """Run the process, and return its outputs and its status."""
        with as_workflow_errors(), contextlib.ExitStack() as stack:
            for leaf in leaf_processes(process):
                require_loaded_here(leaf.process)
            job_order = adopt_job_requirements(process, _unwrap_long_lists(job_order_object))
            change_steps(process, self._settings)
            warn_of_idle_placements(process)
            context, links = runtime_context, False
            if path := self._settings.samples:
                self._sheet = sheet = load_samples(path, process, job_order, context)
                job_order = sheet.first_job_order
                if not context.validate_only:
                    stack.enter_context(sheet.folder.locked())
                    if not context.cachedir:
                        links = context.move_outputs == "move"
                        context = with_default_cache(context, sheet.folder)
            workspace = stack.enter_context(open_workspace(context))
            context, self._folders = workspace.context, list(workspace.roots)
            if context.validate_only:
                return SingleJobExecutor().execute(process, job_order, context, logger)
            self._outputs = RunOutputs(expected_outputs(process), workspace, link=links)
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
        settings, context, sheet = self._settings, runtime_context, self._sheet
        if settings.gpu_report:
            check_writable(settings.gpu_report, "run report")
        if settings.tool_cache:
            self._folders.append(open_tool_cache(settings.tool_cache))
        parallel = self._parallel or bool(sheet)
        backend = load_backend(settings, parallel=parallel, max_cores=self._max_cores)
        outline = Outline(process, job_order_object, context, settings, parallel=parallel)
        self._may_be_cached = bool(context.cachedir) and not (sheet and _is_empty(context.cachedir))
        if context.cachedir:
            copies = any(tool.may_change_inputs for tool in outline.tools)
            handouts = Handouts(context.tmp_outdir_prefix, copies=copies)
            self._cache = Cache(context.cachedir, backend, handouts)
            backend.kept_jobs = self._cache.left_jobs.kept_jobs
        run, reporter, results = self._assemble(outline, backend, job_order_object)
        display = ProgressDisplay(backend, outline, reporter)
        loop = MainLoop(run, display)
        if settings.simulate:
            logger.info("The GPUs are simulated (%s): steps run here, unbound.", settings.simulate)
        with on_signals(loop.interrupt):
            try:
                with contextlib.closing(backend):
                    self._open(run, job_order_object, context)
                    loop.run()
                    if results:
                        self.output_callback(*results.close())
            except Exception:
                if not loop.signal:  # else it is only the noise of being interrupted
                    raise
            finally:
                status = self.final_status[0] if self.final_status else "permanentFail"
                self._report(reporter, "interrupted" if loop.signal else status, display)
        if loop.signal:
            _pass_on(loop.signal)
        self._deliver(loop.error)

    def _open(self, run: Run, job_order: Any, context: RuntimeContext) -> None:
        """Refuse a workflow that cannot run, or else get the back end ready."""
        backend, process, sheet = run.backend, run.outline.process, self._sheet
        folders = [*self._folders, *filter(None, [context.cachedir])]
        backend.cachedir = context.cachedir
        backend.review(
            lambda: preview(
                process, job_order, run.needs, context, sheet.input_paths if sheet else (), folders
            )
        )
        check_before_run(process, job_order, run.needs, backend, context, self._may_be_cached)
        backend.open(folders)

    def _assemble(
        self, outline: Outline, backend: Backend, job_order: Any
    ) -> tuple[Run, Reporter, SampleResults | None]:
        """Make the parts of a run: for one job order, or for each sample of the sheet."""
        outputs, results = self._outputs, None
        driver: Driver
        if (sheet := self._sheet) and self._cache:
            names, checksums = [sample.name for sample in sheet.samples], self._cache.checksums
            reporter = Reporter(outline, backend, outputs.outdir, names, str(sheet.folder.logs))
            results = SampleResults(
                sheet, outputs, checksums, backend.stop, reporter.sample_changed
            )
            driver = Cohort(outline, sheet.shared, sheet.samples, results, backend.drain)
        else:
            reporter = Reporter(outline, backend, outputs.outdir)
            driver = WorkflowDriver(
                outline,
                job_order,
                self.output_callback,
                parallel=self._parallel,
                on_failure=backend.drain,
            )
        self._reporter = reporter
        run = Run(
            backend=backend,
            outline=outline,
            driver=driver,
            needs=NeedEvaluator(self._settings),
            cache=self._cache,
            observer=reporter,
            finished=outputs.finished,
        )
        return run, reporter, results

    def _report(self, reporter: Reporter, status: str, display: ProgressDisplay) -> None:
        with _logging_errors():  # the outputs matter more than the report
            reporter.close(status, display.progress(TaskTable()))
        if self._sheet:
            with _logging_errors():
                write_atomically(str(self._sheet.folder.page), render_page(reporter.report))

    def _deliver(self, error: BaseException | None) -> None:
        """Deliver the outputs that there are, and only then raise any error of the run."""
        if not self._sheet and self.final_output and (outputs := self.final_output[0]) is not None:
            checksums = self._cache.checksums if self._cache else None
            failed = self.final_status[0] != "success"
            self.final_output[0] = self._outputs.deliver(dict(outputs), failed, checksums)
            if error and self._outputs.delivered_any:
                logger.warning("The outputs that were finished are in %s.", self._outputs.outdir)
        if isinstance(error, WorkflowException | CwlCudaError | SystemExit):
            raise error
        if error:
            raise WorkflowException(str(error)) from error


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except CwlCudaError as error:
        logger.error("%s", error)


def _is_empty(folder: str | None) -> bool:
    return not any(Path(folder or "").glob("*"))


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
