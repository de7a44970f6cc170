"""Pulling or building each image once, before any of its steps takes a lease."""

from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from cwl_cuda.base.background import in_background
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.shims.images import ImageSource, image_source
from cwl_cuda.runner.tasks.task import Task


class _Fetch(NamedTuple):
    image: Future[str | None]
    tasks: list[Task]


class Images:
    """One run's images, and the tasks that wait for them. A fetch that failed is not remembered."""

    def __init__(self, remote: bool) -> None:
        self._remote = remote
        self._sources: dict[GpuTool, ImageSource | None] = {}
        self._fetches: dict[Hashable, _Fetch] = {}
        self._images: dict[Hashable, str | None] = {}

    @property
    def busy(self) -> bool:
        """Whether any task waits."""
        return bool(self._fetches)

    @property
    def tasks(self) -> list[Task]:
        """The tasks that wait."""
        return [task for fetch in self._fetches.values() for task in fetch.tasks]

    def source_of(self, task: Task) -> ImageSource | None:
        """Return where the task's image comes from, if it has one."""
        if task.tool not in self._sources:
            _check_inputs(task)
            self._sources[task.tool] = image_source(task.tool, task.context, self._remote)
        return self._sources[task.tool]

    def holds(self, task: Task) -> bool:
        """Keep a task whose image is not at hand, and tell whether it was kept."""
        if (source := task.image) is None or source.key in self._images:
            return False
        if source.key not in self._fetches:
            self._fetches[source.key] = _Fetch(in_background(source.fetch), [])
        self._fetches[source.key].tasks.append(task)
        return True

    def image_of(self, task: Task) -> str | None:
        """Return what the engine is to be given, if that was fetched here."""
        return self._images.get(task.image.key) if task.image else None

    def collect(self) -> Iterator[tuple[Task, Exception | None]]:
        """Yield the tasks whose wait is over, each with the error if it was in vain."""
        for key, fetch in [pair for pair in self._fetches.items() if pair[1].image.done()]:
            del self._fetches[key]
            if not (error := fetch.image.exception()):
                self._images[key] = fetch.image.result()
            for task in fetch.tasks:
                source = self._sources[task.tool]
                yield task, source.as_cwltool_would(error) if source and error else None


def _check_inputs(task: Task) -> None:
    """Raise what is wrong with the inputs before anything about the image, as cwltool does."""
    if task.tool.get_requirement("DockerRequirement")[0] or task.context.default_container:
        task.tool.builder(task.job_order, task.context)
