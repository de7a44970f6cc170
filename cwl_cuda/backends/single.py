"""Running one command through a back end, without a workflow around it."""

import contextlib
from collections.abc import Iterator

from cwl_cuda.backends.base import Backend
from cwl_cuda.backends.step import STOPPED, Step
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.request.model import Need


@contextlib.contextmanager
def granted(
    backend: Backend, name: str, need: Need, tool: str | None = None, workflow: str | None = None
) -> Iterator[Step]:
    """Wait until the need is granted, and yield the step to run."""
    step = Step(name=name, need=need, fit=backend.assess(need), tool=tool, workflow=workflow)
    if step.fit.problem and not step.fit.refused:
        logger.warning("[job %s] %s", name, step.fit.fallback())
    step.refusal = step.fit.problem if step.fit.refused else None
    try:
        if not step.refusal:
            backend.enqueue(step)
            while not backend.ready():
                if backend.stop.wait(backend.poll_seconds):
                    raise CwlCudaError(f"{name} did not start: {STOPPED}")
        if step.refusal:
            raise CwlCudaError(f"{name} cannot run: {step.refusal}")
        yield step
    finally:
        backend.release(step)
