"""Pulling or building each image once, before any of its steps takes a lease."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future

from cwl_cuda.backends.base import Backend
from cwl_cuda.runner.cwl.call import ToolCall
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.runner.cwl.shims.images import ImageSource, image_source
from cwl_cuda.runner.tasks.task import Task
from cwl_cuda.runner.tasks.workers import Workers

OnFetched = Callable[[ImageSource, list[Task], BaseException | None], None]


class Images:
    """One run's images. A fetch that failed is not remembered, so a later task tries again."""

    def __init__(self, workers: Workers, on_fetched: OnFetched, backend: Backend) -> None:
        self._workers = workers
        self._on_fetched = on_fetched
        self._backend = backend
        self._sources: dict[GpuTool, ImageSource | None] = {}
        self._waiting: dict[Hashable, list[Task]] = {}
        self._names: dict[Hashable, str | None] = {}

    def source_of(self, call: ToolCall) -> ImageSource | None:
        """Return where a call's image comes from, if it has one."""
        tool, context = call.tool, call.context
        if tool not in self._sources:
            if tool.get_requirement("DockerRequirement")[0] or context.default_container:
                tool.builder(call.job_order, context)  # cwltool reports bad inputs first
            backend = self._backend
            self._sources[tool] = image_source(
                tool, context, backend.remote, backend.has_own_engine
            )
        return self._sources[tool]

    def is_missing(self, call: ToolCall) -> bool:
        """Tell whether a call has an image that is not here yet."""
        return bool(call.image and call.image.key not in self._names)

    def name_for_engine(self, call: ToolCall) -> str | None:
        """Return the name or the file that the engine is to be given."""
        return self._names.get(call.image.key) if call.image else None

    def fetch_for(self, task: Task) -> None:
        """Fetch a task's image, unless that is under way. `on_fetched` is called afterwards."""
        source = task.call.image
        assert source

        def end(future: Future[str | None]) -> None:
            if not future.exception():
                self._names[source.key] = future.result()
            self._on_fetched(source, self._waiting.pop(source.key), future.exception())

        if source.key not in self._waiting:
            self._workers.submit(source.fetch, end)
        self._waiting.setdefault(source.key, []).append(task)
