"""What a task leaves when it ends: lines in the log, outputs to keep, or an error of the run."""

from typing import Any

from cwl_cuda.base.log import Once, logger
from cwl_cuda.runner.cwl import thread_log
from cwl_cuda.runner.cwl.errors import has_own_exit_code, message_of
from cwl_cuda.runner.cwl.objects import file_objects
from cwl_cuda.runner.results.kept import Finished
from cwl_cuda.runner.tasks.run import Run
from cwl_cuda.runner.tasks.task import Attempt, Task


class Endings:
    """Logs how tasks end, and keeps their outputs. Only the main thread uses it."""

    def __init__(self, run: Run) -> None:
        self.error: BaseException | None = None  # to raise once the finished outputs are safe
        self._run = run
        self._once = Once()

    def log_success(self, attempt: Attempt) -> None:
        """Log what was held back until the attempt's result was known."""
        thread_log.release(attempt.held_log)
        if attempt.own_cache_mib:
            self._once.say(
                f"[job {attempt.task.name}] put {attempt.own_cache_mib} MiB into its own ~/.cache, "
                "which no other step sees. With --tool-cache DIR, steps share such downloads.",
                key="tool cache",
            )

    def log_failure(self, attempt: Attempt) -> None:
        """Log why a task's last attempt has failed."""
        if attempt.outcome and attempt.outcome.failure:
            logger.error("[job %s] %s", attempt.task.name, attempt.outcome.failure)
        else:
            thread_log.release(attempt.held_log)
        if attempt.error:
            self.log_error(attempt.task, attempt.error)

    def log_error(self, task: Task, error: BaseException) -> None:
        """Log a task's error. One that decides cwltool's exit code is raised at the end instead."""
        if not task.call.sample and (task.call.context.toplevel or has_own_exit_code(error)):
            self.error = self.error or error
        else:
            trace = error if task.call.context.debug else None
            logger.error("[job %s] %s", task.name, message_of(error), exc_info=trace)

    def stop_run(self, error: Exception) -> None:
        """Stop the whole run for an error that is not one task's own."""
        self.error = self.error or error
        self._run.backend.stop.set()

    def outputs_of_failure(self, attempt: Attempt) -> Any:
        """Return what the workflow gets from a failed task.

        In a scatter, half a result must not stand among the whole ones, so it is kept apart.
        """
        task, outputs = attempt.task, attempt.outputs
        if not task.call.scattered_inputs:
            return outputs
        if any(item.get("size", 1) for item in file_objects(outputs)):
            self.keep(task, f"{task.name}.failed", outputs)
        return None

    def keep(self, task: Task, name: str, outputs: Any) -> None:
        """Make sure that the outputs are not lost, even if the run fails or is stopped."""
        attempt = task.attempts[-1]
        folder = None if attempt.folder_is_cached else attempt.folder
        call = task.call
        if folder or not call.sample:  # a sample's cached steps need no keeping
            self._run.finished.append(
                Finished(name, outputs, folder, call.scattered_inputs, call.sample)
            )
