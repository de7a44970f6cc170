"""Building Apptainer's command line on a host that lacks it, for a node that has it."""

import functools
import os
from typing import Any

from cwltool import singularity, singularity_utils
from cwltool.errors import WorkflowException

_ASSUMED = "apptainer version 1.3.0"


@functools.cache
def _assume_a_version() -> None:
    """Fill in what cwltool would find out by running the program, and then remember."""
    module: Any = singularity
    plain, module.check_output = module.check_output, lambda *_, **__: _ASSUMED
    try:
        singularity.get_version()
    finally:
        module.check_output = plain
    singularity_utils._USERNS = False


def find_image_without_apptainer(job: Any, requirement: Any, prefix: str, *newer: Any) -> str:
    """Return the file of an image that is here already. Nothing can be pulled or built."""
    _assume_a_version()
    requirement.pop("dockerFile", None)
    if not job.get_image(requirement, False, prefix, False, *newer):
        raise WorkflowException(
            "Apptainer is not on this host. Pull the image on a node, and name its file."
        )
    return os.path.abspath(str(requirement["dockerImageId"]))
