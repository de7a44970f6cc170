"""Options whose values are arguments for another program: --engine-args and --sbatch."""

import re
import shlex
from collections.abc import Iterator

ARGUMENT_OPTIONS = ("--engine-args", "--sbatch")
_GRANT_FLAGS = ("--gpus", "--cpuset-cpus", "--cpuset-mems", "--privileged", "--no-nv")
_TRACKING_FLAGS = ("--name", "--cidfile", "--detach", "-d")
_MOUNT_FLAGS = ("-v", "--volume", "-B", "--bind")
_MOUNT = re.compile(rf"(?:{'|'.join(_MOUNT_FLAGS)})[ =][^:,]+:([^:,]+)(?::[\w,]+)?$")
_GRANT_VALUE = re.compile(
    r"(?:^|,|^-e)(?:(?:CUDA|NVIDIA)_VISIBLE_DEVICES|CWL_CUDA_\w+|locks)(?:=|$)"
    r"|^nvidia\.com/gpu=|(?:^|[=,])/dev/nvidia[0-9]"
)


def attach_arguments(argv: list[str]) -> list[str]:
    """Rewrite `--sbatch VALUE` as `--sbatch=VALUE`, or argparse would read VALUE as an option."""

    def joined() -> Iterator[str]:
        words = iter(argv)
        for word in words:
            value = next(words, None) if word in ARGUMENT_OPTIONS else None
            yield word if value is None else f"{word}={value}"

    return list(joined())


def split_arguments(text: str) -> list[str]:
    """Split as a shell would, with nothing expanded."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\N{NO-BREAK SPACE}"  # common in text pasted from a web page
    try:
        return list(words)
    except ValueError as error:
        raise ValueError(f"{text!r} cannot be split into words: {str(error).lower()}.") from None


def engine_args(text: str) -> str:
    """Reject container engine arguments that would change the grant or hide the container."""
    for word in split_arguments(text):
        flag, _, value = word.partition("=") if word.startswith("--") else (word, "", word)
        if flag in _GRANT_FLAGS or _GRANT_VALUE.search(value):
            raise ValueError(
                f"{word!r} would undo the step's grant of GPUs and CPUs. Leave it out, and ask "
                "through CUDARequirement, gpu:Placement or the GPU options."
            )
        if flag in _TRACKING_FLAGS:
            raise ValueError(f"{word!r} would hide the container from the run. Leave it out.")
    return text


def without_replaced_mounts(words: list[str]) -> list[str]:
    """Drop each mount that a later mount with the same target replaces.

    Docker rejects duplicates.
    """
    groups: list[list[str]] = []
    for word in words:
        if groups and groups[-1] in ([flag] for flag in _MOUNT_FLAGS):
            groups[-1].append(word)
        else:
            groups.append([word])
    mounts = (_MOUNT.match(" ".join(group)) for group in groups)
    targets = [mount and mount[1].rstrip("/") for mount in mounts]
    kept = (n for n, target in enumerate(targets) if not (target and target in targets[n + 1 :]))
    return [word for n in kept for word in groups[n]]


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
    words = split_arguments(text)
    for before, word in zip(["", *words], words, strict=False):
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        for name, (shortest, letter) in _OWN_SBATCH.items():
            if flag == letter or (flag.startswith(shortest) and name.startswith(flag)):
                raise ValueError(f"{name} would break the tracking of the jobs. Leave it out.")
        takes_value = before.startswith("-") and "=" not in before
        if word in (":", "--") or not (word.startswith("-") or takes_value):
            raise ValueError(f"{word!r} is not an option. Write them as in --account=NAME.")
    return text
