"""What we carry on cwltool's RuntimeContext.

cwltool copies the context for every step and passes nothing else down, so these ride on it as
attributes. No other module reads or sets them.
"""

import threading
from typing import Any

from cwltool.context import RuntimeContext
from cwltool.mutation import MutationManager

_RECEIVER = "cwl_cuda_receiver"
_LINEAGE = "cwl_cuda_lineage"


def set_receiver(context: RuntimeContext, receiver: object) -> None:
    """Name the object that takes this run's tools. Its jobs may be made in several threads."""
    setattr(context, _RECEIVER, receiver)
    context.mutation_manager = _LockedMutations()


def receiver_of(context: RuntimeContext) -> Any:
    """Return that object; None if plain cwltool is running the process."""
    return getattr(context, _RECEIVER, None)


def set_lineage(context: RuntimeContext, lineage: object) -> None:
    """Note which sample, and which element of each scatter, this context is for."""
    setattr(context, _LINEAGE, lineage)


def lineage_of(context: RuntimeContext) -> Any:
    """Return that note; None if plain cwltool is running the process."""
    return getattr(context, _LINEAGE, None)


class _LockedMutations(MutationManager):
    """cwltool's record of which step reads or updates which file, made safe for threads."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def register_reader(self, stepname: str, obj: Any) -> None:
        with self._lock:
            super().register_reader(stepname, obj)

    def release_reader(self, stepname: str, obj: Any) -> None:
        with self._lock:
            super().release_reader(stepname, obj)

    def register_mutation(self, stepname: str, obj: Any) -> None:
        with self._lock:
            super().register_mutation(stepname, obj)
