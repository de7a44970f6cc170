"""What all the tasks of a run share."""

from dataclasses import dataclass

from cwl_cuda.backends.base import Backend
from cwl_cuda.runner.cwl.needs import NeedEvaluator
from cwl_cuda.runner.cwl.outline import Outline
from cwl_cuda.runner.results.cache import Cache
from cwl_cuda.runner.results.kept import Finished
from cwl_cuda.runner.tasks.driver import Driver
from cwl_cuda.runner.tasks.task import Observer


@dataclass(frozen=True, kw_only=True)
class Run:
    """The parts of one run that its tasks use."""

    backend: Backend
    outline: Outline
    driver: Driver
    needs: NeedEvaluator
    cache: Cache | None
    observer: Observer
    finished: list[Finished]  # gets each step whose outputs must not be lost
