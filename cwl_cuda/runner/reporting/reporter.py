"""Keeping a run's report as its steps end."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cwl_cuda.backends.base import Backend, Outcome
from cwl_cuda.base.causes import OTHER, PHRASES
from cwl_cuda.base.log import logger, plural, printable, without_credentials
from cwl_cuda.base.settings import Settings
from cwl_cuda.report.advice import advise
from cwl_cuda.report.best_change import best_change
from cwl_cuda.report.failures import describe_failures, describe_repeats, name_of
from cwl_cuda.report.record import AttemptRecord, GpuRecord, Report, StepRecord
from cwl_cuda.runner.cwl.objects import is_file_object, is_literal, local_path
from cwl_cuda.runner.reporting.evidence import examine
from cwl_cuda.runner.reporting.failure_logs import FailureLogs
from cwl_cuda.runner.tasks.output_tail import Secrets, shorten
from cwl_cuda.runner.tasks.task import Attempt, Evidence, Task
from cwl_cuda.scheduling.forecast import Forecast

_MOST_ADVICE = 5
_LONGEST_INPUT = 300


class Reporter:
    """Builds the report of a run as its steps end, and logs the summary."""

    def __init__(self, name: str, context: Any, settings: Settings, *, lone: bool) -> None:
        self.report = Report(workflow=name, simulated=bool(settings.simulate), started=time.time())
        self.secrets = Secrets(context.secret_store)
        self._logs = FailureLogs(context.log_dir)
        self.forecast = Forecast()
        self.failed = 0
        self.finished = 0
        self._kept = 0  # finished steps whose results are in the cache
        self._cachedir = context.cachedir
        self._takes_most = settings.gpu_count == "max"
        self._lone = lone  # whether the run is of one tool, and not of a workflow
        self._gpus: dict[GpuRecord, None] = {}

    def examine(self, attempt: Attempt) -> Evidence:
        """Keep a failed attempt's output, and return its cause."""
        return examine(attempt, self._logs, self.secrets)

    def task_ended(self, task: Task, status: str) -> None:
        """Record a step that has ended, or will never start."""
        self.failed += status.endswith("Fail")
        self.finished += status in ("success", "cached")
        self._kept += status in ("success", "cached") and task.is_cached
        facts = self._facts(task.attempts[-1]) if task.attempts else {"queued": task.queued}
        if status == "success":
            last = task.attempts[-1]
            self.forecast.add(task.tool, time.monotonic() - last.began, last.step.gpu_count > 0)
            if self._takes_most and last.step.gpu_count > (
                least := max(last.step.fit.count_min, 1)
            ):
                facts["gpu_count_min"] = least
        if task.problem:
            facts |= {"cause": OTHER, "reason": shorten(self.secrets.hide_in(task.problem))}
        self.report.steps.append(
            StepRecord(
                step=task.name,
                status=status,
                tool=task.tool.place,
                inputs=self._inputs(task),
                attempts=[
                    replace(AttemptRecord(status=each.status, **self._facts(each)), last_lines=())
                    for each in task.attempts[:-1]
                ],
                **facts,
            )
        )

    def _facts(self, attempt: Attempt) -> dict[str, Any]:
        outcome, grant = attempt.outcome or Outcome(), attempt.step.grant
        if grant and attempt.released and not outcome.started:  # it held GPUs, but never began
            outcome = grant.ended_at(attempt.released)
        started, ended = outcome.started, outcome.ended
        self._gpus.update(dict.fromkeys(outcome.gpus))
        return {
            "uuids": [gpu.uuid for gpu in outcome.gpus],
            "cpus": outcome.cpus,
            "host": outcome.host,
            "shared": outcome.shared,
            "queued": attempt.queued,
            "started": started,
            "ended": ended,
            # A Slurm node's clock may be behind this host's, or ahead of it.
            "wait_seconds": round(max(0, started - attempt.queued), 3) if started else None,
            "run_seconds": round(max(0, ended - started), 3) if started and ended else None,
            "usage": outcome.usage,
            "job_id": outcome.job_id,
            "exit_code": attempt.exit_code,
            "sequel": attempt.sequel,
            **(vars(attempt.evidence) if attempt.evidence else {}),
        }

    def _inputs(self, task: Task) -> dict[str, Any]:
        return {name: self._brief(value) for name, value in task.call.scattered_inputs.items()}

    def _brief(self, value: Any) -> Any:
        """Return an input as a number, or as text of bounded length. A file goes by its path."""
        if isinstance(value, bool | None):
            return value
        if isinstance(value, int | float) and math.isfinite(value):
            return int(value) if isinstance(value, int) else float(value)
        text = self.secrets.hide_in(_as_text(value))
        return text if len(text) <= _LONGEST_INPUT else f"{text[:_LONGEST_INPUT]}..."

    def attempt_failed(self, attempt: Attempt) -> None:
        """Say at once that an attempt has failed, and where its output is."""
        if evidence := attempt.evidence:
            name = name_of(f"[job {attempt.task.name}]", self._inputs(attempt.task))
            where = f"; its output is in {evidence.log}" if evidence.log else ""
            logger.info("%s", printable(f"{name} {PHRASES[evidence.cause]}{where}"))

    def conclude(self, kept: str | None) -> None:
        """End the log of a run that did not succeed: what failed, what is kept, how to go on."""
        report, lines = self.report, []
        began = self.finished or any(each.started or each.log for each in report.tries())
        if report.status != "success" and (began or not self._lone):
            lines = [*describe_failures(report), self._way_on() if began else None]
        if kept:
            lines.append(f"The outputs of the finished steps are kept under {kept}")
        if text := "\n".join(filter(None, lines)):
            logger.warning("%s", text)

    def _way_on(self) -> str | None:
        if self._cachedir:
            return (
                f"To go on, run the same command again: it takes {plural(self._kept, 'step')} "
                "from the cache, and runs the rest."
            )
        if self._lone:
            return None
        return (
            f"{plural(self.finished, 'step')} had finished, and a rerun starts from the beginning. "
            "With --cachedir DIR, it would not run them again."
        )

    def close(self, status: str, backend: Backend) -> None:
        """Log the summary, and write the report if one is wanted."""
        report = self.report
        self._logs.close()
        report.status, report.ended = status, time.time()
        report.gpus = list(dict.fromkeys([*backend.gpus(), *self._gpus]))
        report.sharing = backend.sharing()
        report.steps.sort(key=lambda step: (step.started is None, step.started or step.queued))
        if self._gpus:
            logger.info("%s", report.summary())
            for line in filter(None, [best_change(report), *advise(report)[:_MOST_ADVICE]]):
                logger.info("%s", printable(line))
        for line in describe_repeats(report):
            logger.info("%s", line)
        if backend.settings.gpu_report:
            report.write(backend.settings.gpu_report)


def _as_text(value: Any) -> str:
    if is_file_object(value):
        name = value.get("basename", "") if is_literal(value) else value["location"]
        return local_path(value) or _as_text(name)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {_as_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value[:_LONGEST_INPUT]))}]"
    return without_credentials(str(value))
