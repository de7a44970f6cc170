"""Handing our errors to cwltool, which prints its own kind without a traceback."""

import contextlib
from collections.abc import Iterator

from cwltool.errors import WorkflowException

from cwl_cuda.base.errors import CwlCudaError


@contextlib.contextmanager
def as_workflow_errors() -> Iterator[None]:
    """Raise WorkflowException in place of CwlCudaError."""
    try:
        yield
    except CwlCudaError as error:
        raise WorkflowException(str(error)) from error
