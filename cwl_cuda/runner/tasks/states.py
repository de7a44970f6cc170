"""The states of a task, and the only moves between them.

The usual way is NEW, QUEUED, RUNNING, SUCCEEDED. With a cache, SEARCHING comes before QUEUED.
"""

from collections import OrderedDict
from collections.abc import Collection
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar


class State(Enum):
    """Where a task is. The comment on each state says what the task waits for."""

    NEW = auto()  # for the main thread to work out what it needs
    SEARCHING = auto()  # for a worker to read its inputs, and to look for its result in the cache
    DUPLICATE = auto()  # for an identical task, of this run or another, to make that result
    FETCHING = auto()  # for a worker to pull or build its image
    THROTTLED = auto()  # for a place under --for-step's parallel=N
    PREPARING = auto()  # for a worker to stage its files, if that is slow and it needs GPUs
    QUEUED = auto()  # for the back end to give it GPUs, cores and RAM
    RUNNING = auto()  # for a worker to stage its files, run its command and collect its outputs
    UNDECIDED = auto()  # its attempt has failed. It waits for `retries` to say what follows.
    PAUSED = auto()  # for the pause before its next attempt to pass
    # The rest are final.
    SUCCEEDED = auto()
    CACHED = auto()
    FAILED = auto()
    CANCELLED = auto()
    STOPPED = auto()


# For each state: where a task can go from there, and on what event.
TRANSITIONS: dict[State, dict[State, str]] = {
    State.NEW: {
        State.SEARCHING: "its result may be in the cache",
        State.FETCHING: "its image is not here yet",
        State.THROTTLED: "as many of its steps as are allowed are under way",
        State.PREPARING: "it can run, and its staging is slow",
        State.QUEUED: "it can run",
        State.FAILED: "its inputs are wrong, or no machine fits it",
    },
    State.SEARCHING: {
        State.CACHED: "its result was found",
        State.DUPLICATE: "its result is being made elsewhere",
        State.FETCHING: "there is no result, and its image is not here yet",
        State.THROTTLED: "there is no result, and as many as are allowed are under way",
        State.PREPARING: "there is no result, and its staging is slow",
        State.QUEUED: "there is no result",
        State.FAILED: "its inputs are wrong, or there is no result and no machine fits it",
    },
    State.DUPLICATE: {
        State.NEW: "the identical task has ended, or it is time to ask the other run again",
    },
    State.FETCHING: {
        State.NEW: "the image has come",
        State.FAILED: "the image cannot be had",
    },
    State.THROTTLED: {
        State.PREPARING: "it has a place, and its staging is slow",
        State.QUEUED: "it has a place",
    },
    State.PREPARING: {
        State.QUEUED: "it is prepared, or the disk has no room to prepare it early",
    },
    State.QUEUED: {
        State.RUNNING: "the back end has made it ready",
        State.FAILED: "the back end can no longer run it",
    },
    State.RUNNING: {
        State.SUCCEEDED: "the attempt has succeeded",
        State.UNDECIDED: "the attempt has failed",
        State.CACHED: "another run made its result while it was queued",
        State.DUPLICATE: "another run began to make its result while it was queued",
        State.NEW: "the cluster has no GPU that meets its hint, so it never began",
        State.FAILED: "its job could not be made",
    },
    State.UNDECIDED: {
        State.NEW: "it is retried at once",
        State.PAUSED: "it is retried after a pause",
        State.FAILED: "it is not retried",
    },
    State.PAUSED: {
        State.NEW: "the pause is over",
    },
}
for _moves in TRANSITIONS.values():
    _moves[State.CANCELLED] = "the user has cancelled it, or its sample"
    _moves[State.STOPPED] = "the run is ending"


class _HasState(Protocol):
    state: State


T = TypeVar("T", bound=_HasState)


class TaskTable(Generic[T]):
    """The tasks that have not ended, by state. Only `move` changes a task's state."""

    def __init__(self) -> None:
        self.moves = 0  # how many there have been
        self._tasks: dict[State, OrderedDict[T, None]] = {s: OrderedDict() for s in TRANSITIONS}

    def __getitem__(self, state: State) -> Collection[T]:
        """Return the tasks in a state, in the order in which they entered it."""
        return self._tasks[state].keys()

    def __len__(self) -> int:
        return sum(map(len, self._tasks.values()))

    def everything(self) -> list[T]:
        """Return the tasks in all states."""
        return [task for tasks in self._tasks.values() for task in tasks]

    def add(self, task: T) -> None:
        """Take a new task."""
        self._tasks[task.state][task] = None

    def move(self, task: T, state: State, *, first: bool = False) -> None:
        """Change a task's state. With `first`, it goes before the others in that state."""
        if state not in TRANSITIONS.get(task.state, ()):
            raise AssertionError(f"a task cannot go from {task.state.name} to {state.name}")
        del self._tasks[task.state][task]
        task.state = state
        self.moves += 1
        if state in self._tasks:
            self._tasks[state][task] = None
            self._tasks[state].move_to_end(task, last=not first)
