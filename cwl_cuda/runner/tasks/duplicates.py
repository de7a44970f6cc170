"""The tasks of one run that wait for an identical task, by the key of the shared result."""

from collections import defaultdict

from cwl_cuda.runner.tasks.states import State
from cwl_cuda.runner.tasks.task import Task


class Duplicates:
    """Remembers who waits for which key, and which keys have failed."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Task]] = defaultdict(list)
        self._failed: dict[str | None, str] = {}

    def add(self, task: Task, key: str) -> None:
        """Let a task wait for the task that has reserved this key."""
        self._waiting[key].append(task)

    def take(self, key: str | None) -> list[Task]:
        """Return the tasks that still wait for a key, and forget them."""
        return [task for task in self._waiting.pop(key or "", []) if task.state is State.DUPLICATE]

    def note_failure(self, task: Task) -> None:
        """Remember a sample's failed step, so that it is not run again for every other sample."""
        if task.call.sample and task.lookup and task.lookup.reserved:
            self._failed.setdefault(task.lookup.reserved, task.name)

    def failed_twin(self, task: Task) -> str | None:
        """Return the name of an identical step that has failed, if there is one."""
        return self._failed.get(task.lookup.reserved) if task.lookup else None
