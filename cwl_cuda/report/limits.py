"""What can keep a run's GPUs idle, and what to do about each."""

from typing import NamedTuple

from cwl_cuda.base.log import plural

RAM, CORES, CAP, BARRIER = "ram", "cores", "cap", "barrier"
READING, IMAGE, STAGING = "reading-inputs", "image", "staging"

_WAITS = {
    RAM: "waits for RAM: {}",
    CORES: "waits for cores: {}",
    CAP: "waits because of a cap: {}",
    BARRIER: "waits at a barrier for {}",
    READING: "is reading inputs, for their checksums",
    IMAGE: "waits for its image",
    STAGING: "is staging its files",
}
REMEDIES = {
    RAM: "lower the ramMin of {}, or use a host with more RAM: GPUs were idle while it waited "
    "for RAM",
    CORES: "give {} more cores, with --parallel-max or a larger host: GPUs were idle while its "
    "steps queued",
    CAP: "raise the cap on GPUs (--max-gpus or max-gpus-per-user): it kept {} from idle GPUs",
    BARRIER: "remove the barrier before {}, which `cwl-cuda plan` explains: GPUs were idle while "
    "it waited for a whole scatter",
    READING: "keep the inputs of {} on a faster disk: GPUs were idle while reading inputs for "
    "their checksums, which a rerun remembers",
    IMAGE: "pull the image of {} beforehand: GPUs were idle while it was fetched",
    STAGING: "stage less for {}, or use a faster disk: GPUs were idle while its files were copied "
    "or listed",
}


class Limit(NamedTuple):
    """Why the steps of a tool cannot start now."""

    reason: str
    tool: str
    detail: str = ""

    @property
    def matters_without_gpus(self) -> bool:
        """Whether to mention it even if no GPU is idle. Steps that wait for cores are usual."""
        return self.reason == RAM

    def describe(self, idle_gpus: int) -> str:
        """Return it as a sentence."""
        wait = f"{self.tool} {_WAITS[self.reason].format(self.detail)}."
        verb = "is" if idle_gpus == 1 else "are"
        return f"{plural(idle_gpus, 'GPU')} {verb} idle while {wait}" if idle_gpus else wait
