from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

from cwltool.context import RuntimeContext

from cwl_cuda.runner.cwl import driver


def due_after_a_pass(monkeypatch, wall, cpu):
    """Tell whether the workflow is looked at again a second after a pass that found nothing."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    clocks = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(driver, "time", clocks)

    def jobs(*_):
        clock.wall, clock.cpu = wall, cpu
        yield None

    outline = MagicMock(process=Mock(job=jobs), context=RuntimeContext())
    workflow = driver.WorkflowDriver(outline, {}, None, parallel=False, on_failure=None)
    workflow.advance()
    workflow.end_call(MagicMock(), {}, "success", None)
    clock.wall += 1
    return workflow.is_due(urgent=False)


def test_a_costly_pass_is_not_repeated_soon(monkeypatch):
    assert not due_after_a_pass(monkeypatch, wall=0.1, cpu=0.1)


def test_a_pass_that_a_busy_host_held_up_does_not_delay_the_next_stage(monkeypatch):
    assert due_after_a_pass(monkeypatch, wall=0.1, cpu=0.001)
