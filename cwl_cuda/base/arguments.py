"""Options whose values are arguments for another program, such as --engine-args."""

import re
import shlex
from collections.abc import Iterator

from cwl_cuda.base.options import argument_keys

_GRANT_FLAGS = ("--gpus", "--cpuset-cpus", "--cpuset-mems", "--privileged", "--no-nv")
_TRACKING_FLAGS = ("--name", "--cidfile", "--detach", "-d")
_MOUNT_FLAGS = ("-v", "--volume", "-B", "--bind", "--mount")
_MOUNT = re.compile(
    r"(?:-v|--volume|-B|--bind)[ =][^:,]+:([^:,]+)(?::[\w,]+)?$"
    r"|--mount[ =](?:.*,)?(?:target|dst|destination)=([^,]+)"
)
_GRANT_VALUE = re.compile(
    r"(?:^|,|^-e)(?:(?:CUDA|NVIDIA)_VISIBLE_DEVICES|CWL_CUDA_\w+|locks)(?:=|$)"
    r"|^nvidia\.com/gpu=|(?:^|[=,])/dev/nvidia[0-9]"
)


def attach_arguments(argv: list[str]) -> list[str]:
    """Rewrite `--engine-args VALUE` with `=`, or argparse would read VALUE as an option."""
    flags = [f"--{key}" for key in argument_keys()]

    def joined() -> Iterator[str]:
        arguments = iter(argv)
        for argument in arguments:
            value = next(arguments, None) if argument in flags else None
            yield argument if value is None else f"{argument}={value}"

    return list(joined())


def split_arguments(text: str) -> list[str]:
    """Split as a shell would, with nothing expanded."""
    arguments = shlex.shlex(text, posix=True)
    arguments.whitespace_split, arguments.commenters = True, ""
    arguments.whitespace += "\N{NO-BREAK SPACE}"  # common in text pasted from a web page
    try:
        return list(arguments)
    except ValueError as error:
        raise ValueError(f"{text!r} cannot be split into words: {str(error).lower()}.") from None


def engine_args(text: str) -> str:
    """Reject container engine arguments that would change the grant or hide the container."""
    for argument in split_arguments(text):
        flag, _, value = (
            argument.partition("=") if argument.startswith("--") else (argument, "", argument)
        )
        if flag in _GRANT_FLAGS or _GRANT_VALUE.search(value):
            raise ValueError(
                f"{argument!r} would undo the step's grant of GPUs and CPUs. Leave it out, and ask "
                "through CUDARequirement, gpu:Placement or the GPU options."
            )
        if flag in _TRACKING_FLAGS:
            raise ValueError(f"{argument!r} would hide the container from the run. Leave it out.")
    return text


def without_replaced_mounts(arguments: list[str]) -> list[str]:
    """Drop each mount that a later mount with the same target replaces.

    Docker rejects duplicates.
    """
    groups: list[list[str]] = []
    for argument in arguments:
        if groups and groups[-1] in ([flag] for flag in _MOUNT_FLAGS):
            groups[-1].append(argument)
        else:
            groups.append([argument])
    mounts = (_MOUNT.match(" ".join(group)) for group in groups)
    targets = [mount and (mount[1] or mount[2]).rstrip("/") for mount in mounts]
    kept = (n for n, target in enumerate(targets) if not (target and target in targets[n + 1 :]))
    return [argument for n in kept for argument in groups[n]]
