"""A task's states."""

import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import document, gpus, machine, step, tool, until, workflow, write

from cwl_cuda.runner.results.checksums import Checksums
from cwl_cuda.runner.tasks.states import TRANSITIONS, State, TaskTable


@dataclass(eq=False)
class Task:
    state: State = State.NEW


def test_a_move_that_is_not_in_the_table_is_refused():
    tasks, task = TaskTable(), Task()
    tasks.add(task)
    with pytest.raises(AssertionError, match="from NEW to SUCCEEDED"):
        tasks.move(task, State.SUCCEEDED)
    tasks.move(task, State.FAILED)
    assert (len(tasks), task.state) == (0, State.FAILED)
    with pytest.raises(AssertionError, match="from FAILED to NEW"):
        tasks.move(task, State.NEW)


def test_every_state_can_be_reached():
    reached = {State.NEW}
    for _ in State:
        reached |= {after for state in reached for after in TRANSITIONS.get(state, ())}
    assert reached == set(State)


def test_other_steps_fill_the_gpus_while_one_steps_input_is_read(cli, journal, monkeypatch):
    read, threads = Checksums.read, set()

    def read_slowly(checksums, path):
        if path.endswith("huge"):
            threads.add(threading.current_thread())
            until(lambda: len(journal.events) >= 16)
        return read(checksums, path)

    monkeypatch.setattr(Checksums, "read", read_slowly)
    huge = {"class": "File", "location": Path(write("huge", "x")).as_uri()}
    process = workflow(
        a_slow=step(tool(journal.script(name="slow"), gpus()), [huge]),
        quick=step(tool(journal.script(journal.barrier(8)), gpus()), range(8)),
    )
    argv = ("--simulate", machine(8), "--parallel", "--cachedir", "cache", document(process))
    assert (cli(*argv).code, journal.most_at_once, journal.started[-1]) == (0, 8, "slow")
    assert threads and threading.main_thread() not in threads
