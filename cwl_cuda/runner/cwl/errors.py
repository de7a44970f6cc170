"""Errors that pass between cwltool and us. cwltool prints its own kinds without a traceback."""

import contextlib
from collections.abc import Iterator

from cwltool.errors import UnsupportedRequirement, WorkflowException
from schema_salad.exceptions import ValidationException

from cwl_cuda.base.errors import CwlCudaError


@contextlib.contextmanager
def as_workflow_errors() -> Iterator[None]:
    """Raise WorkflowException in place of CwlCudaError."""
    try:
        yield
    except CwlCudaError as error:
        raise WorkflowException(str(error)) from error


def message_of(error: BaseException) -> str:
    """Return an error's message. An unexpected error is named by its class too."""
    expected = isinstance(error, CwlCudaError | WorkflowException | ValidationException | OSError)
    return str(error) if expected else f"{type(error).__name__}: {error}"


def has_own_exit_code(error: BaseException) -> bool:
    """Tell whether cwltool must see this error, because it exits with a special code for it."""
    return isinstance(error, UnsupportedRequirement | SystemExit)
