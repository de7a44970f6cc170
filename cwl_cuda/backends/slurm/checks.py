"""What `doctor` and `plan` show of Slurm. Neither submits a job."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from cwl_cuda.backends.findings import FAIL, OK, WARN, Finding
from cwl_cuda.backends.menu_fit import fit_menu
from cwl_cuda.backends.remote.cluster import LimitError
from cwl_cuda.backends.slurm import client, jobspec
from cwl_cuda.backends.slurm.cluster import Slurm
from cwl_cuda.backends.step import Fit
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.base.settings import Settings
from cwl_cuda.request.menu import load_menu
from cwl_cuda.request.model import GpuRequest, Need

_RAM = 256


class _Backend(Protocol):
    def assess(self, need: Need) -> Fit: ...
    def options_for(self, name: str, need: Need, count: int) -> jobspec.Options: ...
    def barrier(self, options: jobspec.Options) -> str | None: ...
    def close(self) -> None: ...


def check_jobs(settings: Settings, make: Callable[[Settings], _Backend]) -> Iterator[Finding]:
    """Ask Slurm whether it would accept a job with a GPU, and one without."""
    with contextlib.closing(make(settings)) as backend:
        _ask_once(settings)
        yield _check_job(backend, "a job without a GPU", Need(ram_min=_RAM))
        yield _check_job(backend, "a job with a GPU", Need(ram_min=_RAM, gpu=GpuRequest()))


def sbatch_arguments(
    settings: Settings, steps: Sequence[tuple[str, Need, int]], make: Callable[[Settings], _Backend]
) -> list[list[str]]:
    """Return each step's arguments. Away from the cluster, they come from the menu alone."""
    try:
        client.require_slurm("slurm", "sinfo")
        _ask_once(settings)
    except CwlCudaError as error:
        logger.debug("%s", error)
        logger.warning("Slurm does not answer here, so only the menu chooses the partitions.")
        menu = load_menu(settings.instance_types) if settings.instance_types else None
        kinds = [fit_menu(menu, need, settings)[1] if menu else None for _, need, _ in steps]
        options = [jobspec.job_options(*s, k, settings) for s, k in zip(steps, kinds, strict=True)]
    else:
        with contextlib.closing(make(settings)) as backend:
            options = [backend.options_for(*step) for step in steps]
    return list(map(jobspec.as_arguments, options))


def _ask_once(settings: Settings) -> None:
    """Raise an error at once if the controller is unreachable. A run would keep trying."""
    client.list_nodes(Slurm().destination(jobspec.run_options(settings)))


def _check_job(backend: _Backend, what: str, need: Need) -> Finding:
    level, fit = FAIL if need.gpu else WARN, backend.assess(need)
    if fit.refused:
        return Finding(level, "Slurm", f"{what} cannot run: {fit.problem}")
    options = backend.options_for("cwl-cuda-doctor", need, fit.count_max)
    shown = jobspec.shown(options)
    try:
        client.test_submit(jobspec.as_arguments(options))
    except LimitError as error:
        return Finding(WARN, "Slurm", f"{what} would wait for room: {error}")
    except CwlCudaError as error:
        return Finding(level, "Slurm", f"{what} ({shown}) would be refused: {error}")
    if barrier := backend.barrier(options):
        text = f"{what} ({shown}) may pend for ever: its partition has {barrier}"
        return Finding(WARN, "Slurm", f"{text}. Name another with --sbatch.")
    return Finding(OK, "Slurm", f"it takes {what} ({shown})")
