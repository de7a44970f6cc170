"""Where the main loop gets its tasks from: one workflow, or those of a sheet's samples."""

from typing import Any, Protocol

from cwl_cuda.runner.cwl.call import ToolCall


class Driver(Protocol):
    """See `cwl.driver.WorkflowDriver` and `samples.cohort.Cohort`."""

    @property
    def may_have_more(self) -> bool:
        """Whether `advance` could find something."""

    def note_backlog(self, count: int) -> None:
        """Take note of how many steps wait to start."""

    def is_due(self, urgent: bool) -> bool:
        """Tell whether to advance now. It is `urgent` when the run has nothing else to start."""

    def advance(self) -> list[ToolCall]:
        """Return the calls that have become ready."""

    def hurry(self, call: ToolCall, seconds: float) -> None:
        """Advance sooner, because this call has ended after running for so long."""

    def end_call(self, call: ToolCall, outputs: Any, status: str, ending: str | None) -> None:
        """Take the result of a call. `ending` is "stopped" or "cancelled" if it did not fail."""

    def cancel(self, name: str) -> None:
        """Give up the sample that has this name, if there is one."""

    def go_on(self) -> bool:
        """When nothing is left to run, try what else can be done. Return False if nothing can."""

    def wind_up(self) -> None:
        """Give what results there are, and run nothing more."""
