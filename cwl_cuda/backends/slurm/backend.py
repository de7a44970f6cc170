"""The Slurm back end."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from cwl_cuda.backends.base import STOPPED, Fit, Outcome, Step, within_caps
from cwl_cuda.backends.menu_fit import fit_menu
from cwl_cuda.backends.slurm import client, jobspec, shared, stepfile
from cwl_cuda.backends.slurm.jobspec import Options
from cwl_cuda.backends.slurm.leftovers import RunFile, cancel_leftovers
from cwl_cuda.backends.slurm.partitions import Partitions
from cwl_cuda.backends.slurm.remote import RemoteBackend, unreported_outcome
from cwl_cuda.backends.slurm.submitter import Submitter, cluster_of
from cwl_cuda.backends.slurm.tracker import CAUSES, ENDINGS, GONE, Tracked, Tracker
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger, plural
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.values import MIB
from cwl_cuda.launch.command import Command
from cwl_cuda.report.record import GpuRecord
from cwl_cuda.request.instances import InstanceType
from cwl_cuda.request.menu import load_menu
from cwl_cuda.request.model import Need

_POLL_SECONDS = 0.1  # seconds between looks at a job's folder, at first
_UNEXPLAINED = ("COMPLETED", "FAILED", GONE)  # states in which a result may still come
_FILE_SYSTEM_LAG = 60.0  # seconds for a shared file system to show the result
_FINAL_STATE_WAIT = 15.0  # seconds for Slurm to report why a step was killed
_REFILL = 30.0  # the most seconds that free queue slots wait for a larger batch


class SlurmBackend(RemoteBackend):
    """Runs each step as a Slurm job. The job picks GPUs and CPUs within its allocation."""

    def __init__(self, settings: Settings, *, parallel: bool = False, max_cores: int = 0) -> None:
        client.require_slurm("slurm", "sbatch", "squeue", "scancel", "sinfo")
        self._menu = load_menu(settings.instance_types) if settings.instance_types else None
        super().__init__(settings, parallel=parallel, max_cores=max_cores)
        self.max_running = settings.slurm_max_jobs
        self._given = jobspec.run_options(settings)
        self._tracker = Tracker(self.stop, settings.slurm_poll)
        self._run_file = RunFile(None, self._tracker.prefix)
        self._submitter = Submitter(
            self._tracker, self.stop, lambda name: self._run_file.note(name)
        )
        self._clusters: dict[str | None, tuple[list[client.Node], Partitions]] = {}
        self._clusters_lock = threading.Lock()
        self._jobs: dict[Step, Tracked] = {}
        self._held_back: frozenset[GpuRecord] = frozenset()
        self._refilled_at = 0.0
        self._cancelling = threading.Lock()
        self._cancelled = False

    def open(self, folders: Sequence[str]) -> None:
        """Cancel what a killed run left, and check that the nodes see the folders."""
        super().open(folders)
        if self.cachedir:
            cancel_leftovers(self.cachedir, self._tracker, self.stop)
            self._run_file = RunFile(self.cachedir, self._tracker.prefix)

        def submit(script: str) -> Tracked | None:
            options = self.options_for("cwl-cuda-check", Need(ram_declared=False), 0)
            return self._submitter.submit(options | {"--time": "1"}, lambda _: script, "")

        shared.check_shared(folders, self.nodes(), submit, self.stop)

    def assess(self, need: Need) -> Fit:
        """Check a need against the menu or, without one, against the nodes' GPU counts."""
        return self._fit(need)[0]

    def nodes(self, need: Need | None = None) -> list[client.Node]:
        """Return the nodes of the cluster that such a step goes to."""
        own = jobspec.parse_options(need.sbatch if need else ())
        return self._cluster(self._given | own)[0]

    def _cluster(self, options: Options) -> tuple[list[client.Node], Partitions]:
        name = cluster_of(options)
        with self._clusters_lock:
            if name not in self._clusters:
                nodes = self._tracker.with_retries(lambda: client.list_nodes(name))
                self._clusters[name] = nodes, Partitions(nodes, name)
        return self._clusters[name]

    def _fit(self, need: Need) -> tuple[Fit, InstanceType | None]:
        if self._menu:
            return fit_menu(self._menu, need, self.settings)
        fit = super().assess(need)
        if (request := within_caps(need, self.settings)[0].gpu) is None or request.count_max == 0:
            return fit, None
        most = max((node.gpus for node in self.nodes(need)), default=0)
        if request.count_min > most:
            problem = (
                f"it asks for {request.describe()}, and no Slurm node has more than {most}. "
                "Ask for fewer, or check `sinfo -o %G`."
            )
            fit = fit.with_problem(problem, need)
        # Without a menu nothing says which nodes fit, and asking for more would narrow them.
        wanted = request.count_min or int(self.settings.gpu_count != "min")
        count = request.count_min if fit.refused else min(wanted, most)
        return replace(fit, count_min=count, count_max=count), None

    def options_for(self, name: str, need: Need, count: int, ranks: int = 1) -> Options:
        """Return sbatch's options, with a partition if the default one will not do."""
        kind = self._fit(need)[1]
        build = functools.partial(
            jobspec.job_options, name, need, count, kind, self.settings, ranks=ranks
        )
        options = build()
        partitions = self._cluster(options)[1]
        chosen = partitions.choose(options, count, need.time_limit)
        where: Options = {"--partition": chosen} if chosen else {}
        return build(partition_seconds=partitions.max_seconds(options | where)) | where

    def barrier(self, options: Options) -> str | None:
        """Return the account or QOS list that excludes such a job from its partition, if any."""
        return self._cluster(options)[1].barrier(options)

    def ready(self) -> list[Step]:
        """Return the steps to submit now. Waits until the queue has room for a whole batch."""
        room, now = self.max_running - len(self._running), time.monotonic()
        enough = room >= min(len(self._queue), self.max_running / 2)
        if not (enough or now - self._refilled_at > _REFILL or self._queue.first.attempt > 1):
            return []
        steps = super().ready()
        self._refilled_at = now if steps else self._refilled_at
        return steps

    def _run_from(
        self, folder: str, step: Step, command: Command, relay: Callable[[], None]
    ) -> Outcome:
        need, kind = replace(step.need, time_limit=command.time_limit), self._fit(step.need)[1]
        ranks = next((int(word) for word in command.mpi_argv[1:3] if word.isdigit()), 1)
        options: Options = {}
        try:
            options = self.options_for(step.tool or step.name, need, step.gpu_count, ranks)
            more = {}
            if need.gpu and step.attempt > 1 and kind and kind.vram:
                # The menu's VRAM figure already chose the larger type, so the node skips the check.
                need = replace(need, gpu=replace(need.gpu, vram_mib=None))
            if need.gpu and jobspec.is_part_of_gpu(options.get("--gres")):
                need = replace(
                    need, gpu=replace(need.gpu, share=True, vram_mib=need.gpu.vram_mib or 1)
                )
                more["gpu_busy_fraction"] = 1  # Slurm puts other jobs there on purpose
            self._write_step(folder, step, need, command, **more)
            job = self._submit(step, options, folder)
        except CwlCudaError as error:
            if not self.stop.is_set():
                asked = jobspec.as_arguments(
                    {k: v for k, v in options.items() if k not in jobspec.COMMON}
                )
                return Outcome(failure=f"Slurm did not take the job ({' '.join(asked)}): {error}")
            job = None
        if job is None:
            self._cancel()
            return Outcome(failure=STOPPED, stopped=True)
        logger.info(
            "[job %s] is Slurm job %s%s, with %s%s",
            step.name,
            job.id,
            f" of {job.key.cluster}" if job.key.cluster else "",
            plural(step.gpu_count, "GPU"),
            f" on type {kind.name}" if kind else "",
        )
        self._jobs[step] = job
        try:
            return replace(self._await(step, job, folder, relay), job_id=job.id)
        finally:
            del self._jobs[step]

    def _submit(self, step: Step, options: Options, folder: str) -> Tracked | None:
        """Submit a job. Exclude the nodes that it should avoid, if other nodes can run it."""
        own = step.avoid_hosts | _hosts(step.avoid_gpus)
        for hosts in dict.fromkeys([own | _hosts(self._held_back if step.gpu_count else ()), own]):
            if hosts and self._has_other_node(step, hosts, options.get("--partition")):
                exclude = ",".join(filter(None, [options.get("--exclude"), *sorted(hosts)]))
                try:
                    return self._submitter.submit(
                        options | {"--exclude": exclude},
                        self._script,
                        folder,
                        lambda: step.cancelled,
                    )
                except client.ControllerAwayError:
                    raise
                except CwlCudaError as error:
                    logger.debug("[job %s] cannot go to other nodes: %s", step.name, error)
        return self._submitter.submit(options, self._script, folder, lambda: step.cancelled)

    def _has_other_node(self, step: Step, hosts: Collection[str], partitions: str | None) -> bool:
        gres = jobspec.gres_name(self._fit(step.need)[1]) if step.gpu_count else ""
        return any(
            node.name not in hosts and node.gpus >= step.gpu_count and gres in node.gres
            for node in self.nodes(step.need)
            if not partitions or node.partition.removesuffix("*") in partitions.split(",")
        )

    def can_avoid(self, step: Step, gpus: Collection[GpuRecord]) -> bool:
        """Tell whether another node fits. Slurm picks a job's GPUs, so whole nodes are avoided."""
        options = self.options_for(step.name, step.need, step.gpu_count)
        return self._has_other_node(step, _hosts(gpus), options.get("--partition"))

    def drain(self) -> None:
        """Submit nothing more."""
        super().drain()
        self._submitter.closed = True

    def hold_back(self, gpus: Collection[GpuRecord]) -> None:
        """Keep this run's next GPU jobs off these GPUs' nodes."""
        self._held_back = frozenset(gpus)

    def gpu_memory(self, step: Step, outcome: Outcome) -> tuple[int | None, int | None]:
        """Take the GPU sizes from the menu. Without a menu, a job cannot request a larger GPU."""
        kind = self._fit(step.need)[1]
        had = kind.vram // MIB if kind and kind.vram else super().gpu_memory(step, outcome)[0]
        return had, max((each.vram // MIB for each in self._menu or () if each.vram), default=None)

    def _await(self, step: Step, job: Tracked, folder: str, relay: Callable[[], None]) -> Outcome:
        began = time.monotonic()
        deadline, was_cancelled = None, False
        while (outcome := stepfile.read_record(folder, Outcome)) is None:
            now = time.monotonic()
            relay()
            if failed := self._prologue_failure(folder):
                self._tracker.forget(job)
                return failed
            if job.ended.is_set():
                deadline = deadline or now + _FILE_SYSTEM_LAG * (job.state in _UNEXPLAINED)
                if now >= deadline:
                    return unreported_outcome(
                        folder, failure=_ending(job, folder), cause=CAUSES.get(job.state)
                    )
            if (self.draining or step.cancelled) and stepfile.withdraw_step(folder):
                self._tracker.forget(job)
                self._tracker.cancel(job)  # should that fail, it ends as soon as it starts
                return Outcome(failure=STOPPED, stopped=True)
            if step.cancelled and not was_cancelled:
                was_cancelled = self._tracker.cancel(job)
            if self.stop.wait(min(_POLL_SECONDS + (now - began) / 100, 2)):
                self._cancel()
                late = stepfile.read_record(folder, Outcome)
                if late and not (late.failure or late.exit_code):  # it had finished, and is kept
                    return late
                return unreported_outcome(folder, failure=STOPPED, stopped=True)
        if (outcome.stopped or outcome.exit_code != 0) and not step.cancelled:
            outcome = self._with_final_state(job, folder, outcome)
        self._tracker.forget(job)
        return outcome

    def _with_final_state(self, job: Tracked, folder: str, outcome: Outcome) -> Outcome:
        """Add the job's final state in Slurm to the outcome.

        Slurm ends a job with signals, so the node cannot tell that apart from a stop of the run.
        """
        self._tracker.hurry()
        died = not 0 <= (outcome.exit_code or 0) < 128  # of a signal
        signalled = outcome.stopped or died
        deadline = time.monotonic() + _FINAL_STATE_WAIT + self.settings.slurm_poll * signalled
        while (
            not job.ended.is_set()
            and time.monotonic() < deadline
            and not self.stop.wait(_POLL_SECONDS)
        ):
            continue
        cause = CAUSES.get(job.state, outcome.cause)
        killed = died and job.state in ENDINGS.keys() - _UNEXPLAINED
        if killed or (outcome.stopped and not self.stop.is_set()):
            return replace(outcome, failure=_ending(job, folder), stopped=False, cause=cause)
        if job.state in CAUSES:  # the tool's own codes still say whether it has failed
            return replace(outcome, cause=cause, detail=_ending(job, folder))
        return outcome

    def _cancel(self) -> None:
        with self._cancelling:
            if self.stop.is_set() and not self._cancelled:
                self._cancelled = True
                self._tracker.cancel_all(self._submitter.settle)

    def board(self) -> list[tuple[str, str]]:
        """Return the jobs that hold or await GPUs."""
        jobs = [(step, job) for step, job in list(self._jobs.items()) if step.gpu_count]
        return [(f"job {job.id}", f"{step.name} ({job.state.lower()})") for step, job in jobs[:8]]

    def close(self) -> None:
        """Leave nothing in the queue."""
        self._cancel()
        self._run_file.close(keep=self._cancelled)
        super().close()


def _hosts(gpus: Collection[GpuRecord]) -> frozenset[str]:
    return frozenset(gpu.host for gpu in gpus if gpu.host)


def _ending(job: Tracked, folder: str) -> str:
    """Say how Slurm ended a job."""
    message = f"Slurm job {job.id} {ENDINGS.get(job.state, 'was ended by a signal')}"
    if job.state not in _UNEXPLAINED:
        return f"{message} ({job.state})."
    if not os.path.exists(os.path.join(folder, stepfile.LOG)):
        return (
            f"{message} without running its step: its node cannot see {folder}, or cannot "
            f"run {sys.executable}. {shared.REMEDY}"
        )
    return f"{message}: it was killed by a signal ({job.state})."
