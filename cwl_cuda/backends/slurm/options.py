"""Slurm's options. Every command loads this module, so it imports little."""

from cwl_cuda.base import values
from cwl_cuda.base.options import Option
from cwl_cuda.request.slurm_text import sbatch_options

OPTIONS = {
    "slurm_max_jobs": Option(values.whole(1), "N", "The most jobs to have in Slurm's queue.", 100),
    "sbatch": Option(
        sbatch_options, "'ARGUMENTS'", "More options for sbatch. They add up.", is_arguments=True
    ),
    "slurm_memory": Option(
        values.one_of("total", "per-cpu", "none"),
        "total|per-cpu|none",
        "How ramMin is sent.",
        "total",
    ),
    "slurm_poll": Option(
        values.at_least(0.1, values.seconds),
        "TIME",
        "The least time between two calls of squeue.",
        1.0,
    ),
    "slurm_prologue": Option(str, "FILE", "A script that each job sources first.", is_path=True),
}
