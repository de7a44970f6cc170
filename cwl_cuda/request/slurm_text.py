"""Reading sbatch's options and Slurm's time limits, as a menu or the Slurm back end has them."""

import math

from cwl_cuda.base import values
from cwl_cuda.base.arguments import split_arguments

# The sbatch options that would break job tracking, each with its shortest abbreviation and its
# one-letter form.
_OWN_SBATCH = {
    "--array": ("--ar", "-a"),
    "--wrap": ("--wr", None),
    "--output": ("--ou", "-o"),
    "--error": ("--er", "-e"),
    "--input": ("--inp", "-i"),
    "--comment": ("--comm", None),
    "--wait": ("--wait", "-W"),
    "--test-only": ("--te", None),
    "--requeue": ("--req", None),
    "--quiet": ("--qu", "-Q"),
    "--help": ("--he", "-h"),
    "--usage": ("--usa", None),
    "--version": ("--vers", "-V"),
}


def sbatch_options(text: str) -> str:
    """Validate the user's extra options for sbatch."""
    arguments = split_arguments(text)
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag = argument.partition("=")[0] if argument.startswith("--") else argument[:2]
        for name, (shortest, letter) in _OWN_SBATCH.items():
            if flag == letter or (flag.startswith(shortest) and name.startswith(flag)):
                raise ValueError(f"{name} would break the tracking of the jobs. Leave it out.")
        takes_value = before.startswith("-") and "=" not in before
        if argument in (":", "--") or not (argument.startswith("-") or takes_value):
            raise ValueError(f"{argument!r} is not an option. Write them as in --account=NAME.")
    return text


def slurm_seconds(text: str) -> int | None:
    """Read a time limit. None is no limit."""
    if text.strip().lower() in ("infinite", "unlimited", "n/a"):
        return None
    return math.ceil(values.seconds(text, in_minutes=True))
