"""The Node.js processes that all threads share."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from cwl_utils.errors import JavascriptException
from support import document, javascript, step, tool, workflow

from cwl_cuda.runner.cwl.javascript import _PooledEngine

pytestmark = javascript


@pytest.fixture
def engine():
    return _PooledEngine()


def test_many_threads_get_their_own_answers_from_a_few_processes(engine):
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda n: engine.eval(f"({n} * 2)"), range(64))) == [*range(0, 128, 2)]
    assert 1 <= len(engine.processes_to_kill) <= 4


def test_long_text_that_is_not_ascii_comes_back_whole(engine):
    text = "é✓" * 200_000
    assert engine.eval(f'("{text}")') == text


def test_after_an_error_a_timeout_or_a_crash_the_next_answer_is_right(engine):
    with pytest.raises(JavascriptException, match="no good"):
        engine.eval("{throw 'no good'}")
    with pytest.raises(JavascriptException, match="Long-running script killed"):
        engine.eval("{while (true) {}}", timeout=0.3)
    assert engine.eval("(1 + 1)") == 2
    engine.processes_to_kill[-1].kill()
    engine.processes_to_kill[-1].wait()
    assert engine.eval("(2 + 2)") == 4


def test_a_run_starts_no_process_for_each_thread(spawn, journal):
    work = tool(journal.script(journal.barrier(12)), arguments=["$(1 + 1)"])
    path = document(workflow({"InlineJavascriptRequirement": {}}, x=step(work, over=range(12))))
    run, nodes = spawn("--parallel", "--parallel-max", "12", "--disable-js-validation", path), set()
    while run.poll() is None:
        try:
            children = psutil.Process(run.pid).children()
            nodes |= {child.pid for child in children if "runInNewContext" in str(child.cmdline())}
        except psutil.Error:
            continue
    assert run.result().code == 0 and 1 <= len(nodes) <= 4
