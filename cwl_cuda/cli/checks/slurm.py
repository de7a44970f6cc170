"""Checks whether Slurm would accept the run's jobs, without submitting any."""

import contextlib
from collections.abc import Iterator

from cwl_cuda.backends.slurm import client, jobspec
from cwl_cuda.backends.slurm.backend import SlurmBackend
from cwl_cuda.backends.slurm.srun import SrunBackend
from cwl_cuda.backends.slurm.submitter import cluster_of
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import plural
from cwl_cuda.base.settings import Settings
from cwl_cuda.cli.checks.findings import FAIL, OK, WARN, Finding
from cwl_cuda.request.model import GpuRequest, Need

_RAM = 256


def check_slurm(settings: Settings) -> Iterator[Finding]:
    """Check the back end that the settings name."""
    try:
        if settings.backend == "srun":
            with contextlib.closing(SrunBackend(settings)) as inside:
                gpus = sum(node.gpus for node in inside.nodes)
            text = (
                f"the allocation has {plural(len(inside.nodes), 'node')} and {plural(gpus, 'GPU')}"
            )
            yield Finding(OK if gpus else FAIL, "Slurm", text)
            return
        with contextlib.closing(SlurmBackend(settings)) as backend:
            # Fail at once if the controller is unreachable. A run would keep trying.
            client.list_nodes(cluster_of(jobspec.run_options(settings)))
            yield _check_job(backend, "a job without a GPU", Need(ram_min=_RAM))
            yield _check_job(backend, "a job with a GPU", Need(ram_min=_RAM, gpu=GpuRequest()))
    except CwlCudaError as error:
        yield Finding(FAIL, "Slurm", str(error))


def _check_job(backend: SlurmBackend, what: str, need: Need) -> Finding:
    level, fit = FAIL if need.gpu else WARN, backend.assess(need)
    if fit.refused:
        return Finding(level, "Slurm", f"{what} cannot run: {fit.problem}")
    options = backend.options_for("cwl-cuda-doctor", need, fit.count_max)
    shown = " ".join(
        jobspec.as_arguments({k: v for k, v in options.items() if k not in jobspec.COMMON})
    )
    try:
        client.test_submit(jobspec.as_arguments(options))
    except client.LimitError as error:
        return Finding(WARN, "Slurm", f"{what} would wait for room: {error}")
    except CwlCudaError as error:
        return Finding(level, "Slurm", f"{what} ({shown}) would be refused: {error}")
    if barrier := backend.barrier(options):
        text = f"{what} ({shown}) may pend for ever: its partition has {barrier}"
        return Finding(WARN, "Slurm", f"{text}. Name another with --sbatch.")
    return Finding(OK, "Slurm", f"it takes {what} ({shown})")
