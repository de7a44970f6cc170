"""One attempt, from making cwltool's job to saving its result. This runs in a worker thread."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cwl_cuda.backends.base import Backend
from cwl_cuda.backends.step import STOPPED, Outcome
from cwl_cuda.base.causes import TEMPORARY
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.launch.command import Command
from cwl_cuda.runner.cwl import thread_log
from cwl_cuda.runner.cwl.call import resources_of
from cwl_cuda.runner.cwl.errors import as_workflow_errors
from cwl_cuda.runner.cwl.overrides import change_command
from cwl_cuda.runner.cwl.shims.jobs import Staging
from cwl_cuda.runner.cwl.shims.provenance import Provenance
from cwl_cuda.runner.cwl.tool_cache import filled_own_cache
from cwl_cuda.runner.cwl.workspace import Folders
from cwl_cuda.runner.results.cache import CacheError
from cwl_cuda.runner.results.keying import preserved_variables
from cwl_cuda.runner.results.links import settle_links
from cwl_cuda.runner.results.reuse import Hit
from cwl_cuda.runner.tasks.link_mounts import LinkMounts
from cwl_cuda.runner.tasks.output_tail import Secrets
from cwl_cuda.runner.tasks.preparation import Gate
from cwl_cuda.runner.tasks.task import Attempt, Observer
from cwl_cuda.runner.tasks.verdicts import refuse_cut_off, with_hidden_failure


class Execution:
    """Runs one attempt. cwltool's job stages the files, calls `_run_command`, and collects.

    The command line may hold the number of GPUs. So the job is made after the grant, unless that
    number is fixed. Then it can be made earlier, and waits at a `gate` for the grant.
    """

    def __init__(
        self,
        attempt: Attempt,
        backend: Backend,
        provenance: Provenance,
        observer: Observer,
        links: LinkMounts,
        image: str | None,
        gate: Gate | None,
        on_exit: Callable[[], None],
    ) -> None:
        self._attempt = attempt
        self._backend = backend
        self._provenance = provenance
        self._observer = observer
        self._links = links
        self._image = image
        self._gate = gate
        self._on_exit = on_exit  # is called as soon as the command has ended
        self._count = attempt.step.fit.count_max if gate else attempt.step.gpu_count
        self._job: Any = None
        self._context: Any = None  # the job's
        self._folders: Folders | None = None
        self._earlier: Staging | None = None  # of a killed run's job that this attempt has adopted

    def run(self) -> None:
        """Fill in the attempt. An error is raised only if the job cannot be made."""
        with self._observer.logging(self._attempt):
            try:
                self._run()
            except Exception:
                if self._is_granted_as_planned():
                    raise
            if not self._is_granted_as_planned():
                self._discard()
                if self._gate and self._gate.is_granted:  # a hint has got fewer GPUs
                    self._gate, self._count = None, self._attempt.step.gpu_count
                    self._run()

    def _is_granted_as_planned(self) -> bool:
        """Wait for the grant, if it has not come yet."""
        gate, attempt = self._gate, self._attempt
        return not gate or (gate.wait(attempt.folder) and attempt.step.gpu_count == self._count)

    def _run(self) -> None:
        attempt, lookup = self._attempt, self._attempt.task.lookup
        found = lookup.begin(attempt.step, self._count) if lookup else None
        if isinstance(found, Hit):
            attempt.hit = found
            return
        self._earlier = lookup.adopted.staging if lookup and lookup.adopted else None
        self._make_job(cache_folder=found)
        try:
            if self._earlier:
                self._job.collect_from_earlier(self._earlier, self._context)
                self._earlier.remove_temporary()
            else:
                self._job.run_beside_others(self._context)
        except BaseException as error:
            attempt.error, attempt.status = error, "permanentFail"
        finally:
            thread_log.hold(None)
        if not self._is_granted_as_planned():
            return
        self._provenance.record_gpus(self._context, attempt.outcome)
        if attempt.status != "success" and not attempt.stopped:
            attempt.evidence = self._observer.examine(attempt)
        if lookup and attempt.folder_is_cached:
            exit_code = attempt.exit_code if attempt.status == "success" else None
            try:
                lookup.save(self._job, attempt.outputs, exit_code)
            except CacheError as error:
                attempt.cache_error = error

    def _discard(self) -> None:
        """Undo the preparation."""
        attempt = self._attempt
        if self._folders:
            self._folders.remove(attempt.task.call.context)
        if attempt.task.lookup:
            attempt.task.lookup.abandon()
        attempt.hit = attempt.error = attempt.outputs = attempt.folder = None
        attempt.held_log.clear()

    def _make_job(self, cache_folder: str | None) -> None:
        attempt, step, call = self._attempt, self._attempt.step, self._attempt.task.call
        folders, context = Folders.fresh(call.context), call.context
        if cache_folder:
            folders = replace(folders, outdir=cache_folder)
            context = call.tool.without_checksums(context)  # the cache takes them itself
        self._folders = folders
        attempt.folder, attempt.folder_is_cached = folders.outdir, bool(cache_folder)
        context = folders.applied_to(context)
        context.name, context.cachedir = call.name, None
        if self._earlier:
            context.docker_outdir = self._earlier.outdir_as_seen
        resources = resources_of(step, self._count)
        self._job = job = call.tool.make_job(call.job_order, attempt.receive, context, resources)
        job.name = call.name  # cwltool renames it if an earlier run in this process had the name
        job.image, job.run_command = self._image, self._run_command
        job.hides_engine = self._backend.has_own_engine
        job.set_attempt(step.attempt)
        attempt.in_place = job.updates_in_place()
        self._context = self._provenance.begin(job, call.name)

    @as_workflow_errors()
    def _run_command(self, command: Command) -> int:
        """Run the job's process through the back end, and return an exit code for cwltool."""
        attempt, job = self._attempt, self._job
        thread_log.hold(attempt.held_log)
        command = self._links.added_to(command, attempt.task.call)
        if not self._is_granted_as_planned():
            raise CwlCudaError(STOPPED)
        lookup, staging = attempt.task.lookup, self._earlier or job.staging(self._context)
        if lookup and attempt.folder_is_cached:
            attempt.step.keep_job = functools.partial(lookup.keep_job, staging)
        attempt.outcome = outcome = self._ask_backend(command)
        if outcome.stopped:
            raise CwlCudaError(STOPPED)
        if lookup and (changed := lookup.changed_under_adopted_job()):
            failure = f"{changed} changed while the adopted job ran."
            attempt.outcome = outcome = replace(outcome, failure=failure, cause=TEMPORARY)
        code = 1 if outcome.exit_code is None else outcome.exit_code
        if job.is_success(code) and not outcome.failure:
            secrets = Secrets(attempt.task.call.context.secret_store)
            attempt.outcome = outcome = with_hidden_failure(attempt, outcome, secrets)
        settle_links(job.outdir, staging.host_paths, staging.temporary)
        attempt.own_cache_mib = filled_own_cache(job.outdir)
        if outcome.cut_off:
            job.inspect_outputs(functools.partial(refuse_cut_off, outcome.cut_off))
        if outcome.failure or outcome.exit_code is None:
            job.fail_with(code)
        attempt.command_succeeded = job.is_success(code)
        if not attempt.command_succeeded:
            self._provenance.omit_outputs(self._context)
        return code

    def _ask_backend(self, command: Command) -> Outcome:
        attempt, step, backend = self._attempt, self._attempt.step, self._backend
        preserved = preserved_variables(attempt.task.call.context)
        command = change_command(command, attempt.task.tool, backend.settings, preserved)
        attempt.in_backend, attempt.captured = True, (command.stdout, command.stderr)
        try:
            is_over = (backend.ending or step.cancelled) and not self._earlier
            outcome = Outcome(stopped=True) if is_over else backend.run(step, command)
        finally:
            attempt.in_backend = False
            self._on_exit()
        if not isinstance(outcome, Outcome):
            raise CwlCudaError(f"the back end returned {outcome!r}, which is not an Outcome.")
        if step.cancelled and (outcome.failure or outcome.exit_code != 0):
            return replace(outcome, stopped=True, failure=None, cause=None)
        # A plugin may give an exception where text is expected.
        return replace(outcome, failure=str(outcome.failure)) if outcome.failure else outcome
