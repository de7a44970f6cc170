"""Keeping the history of one run's leases."""

import time
from typing import Any

from cwl_cuda.backends.step import Grant, Outcome, Step
from cwl_cuda.base.log import printable
from cwl_cuda.usage.history import History

_LONGEST_NAME = 500


class LeaseHistory:
    """The records of the leases that the run holds, until their steps are released."""

    def __init__(self, realm: str, nested: bool) -> None:
        self._history = History(realm)
        self._nested = nested
        self._open: dict[Step, dict[str, Any]] = {}

    def begin(self, step: Step, token: str, grant: Grant) -> None:
        """Note a new lease."""
        self._open[step] = {
            "id": token,
            "started": grant.since,
            "gpus": [gpu.uuid for gpu in grant.gpus],
            "workflow": printable(step.workflow or "exec")[:_LONGEST_NAME],
            "step": printable(step.tool or step.name)[:_LONGEST_NAME],
            "shared": grant.shared,
            "nested": self._nested,
        }

    def keep_alive(self, step: Step) -> None:
        """Note that the lease still lasts."""
        self._history.keep_alive(self._open[step])

    def note_end(self, step: Step, outcome: Outcome, failed: bool) -> None:
        """Record how the lease ended. A later call replaces the result of an earlier one."""
        if (lease := self._open.get(step)) and outcome.gpus:
            joules = outcome.usage and outcome.usage.energy_joules
            lease |= {"ended": outcome.ended, "failed": failed, "joules": joules}

    def finish(self, step: Step) -> None:
        """Write the record."""
        if lease := self._open.pop(step, None):
            self._history.add({"ended": time.time()} | lease)

    def close(self) -> None:
        """Write what is left."""
        for step in list(self._open):
            self.finish(step)
        self._history.close()
