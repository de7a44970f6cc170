"""Which sample a step belongs to, and which element it is of each scatter around it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class Lineage:
    """What a step inherits from the workflows and scatters around it."""

    sample: str | None = None
    positions: tuple[int, ...] = ()  # from 1, in each scatter or loop, the outermost first
    scattered: Inputs = field(default_factory=dict)  # its own value of each scattered input
    origins: Inputs = field(default_factory=dict)  # the same for the scatters that fed those
    wakers: tuple[Callable[[], None], ...] = ()  # tell the scatters around it that it has ended
    # These two are shared by the steps of one running workflow.
    elements: dict[tuple[str, int], Inputs] = field(default_factory=dict)  # by output and position
    iterations: Counter[str] = field(default_factory=Counter)  # by step

    def in_workflow(self) -> Lineage:
        """Return the lineage for the steps of a workflow that begins."""
        return replace(self, elements={}, iterations=Counter())

    def in_loop(self, step: str) -> Lineage:
        """Return the lineage of a step's next iteration."""
        self.iterations[step] += 1
        return replace(self, positions=(*self.positions, self.iterations[step]))

    def in_scatter(self, step: str, position: int, own: Inputs, origins: Inputs) -> Lineage:
        """Return the lineage of one element of a step's scatter."""
        return replace(
            self,
            positions=(*self.positions, position),
            scattered=merge_inputs(self.scattered, own, step),
            origins=merge_inputs(self.origins, origins, step),
        )


def merge_inputs(first: Inputs, second: Inputs, step: str) -> dict[str, Any]:
    """Return both sets of inputs. If a name is in both, the second's gets the step's name too."""
    renamed = {f"{step}/{name}" if name in first else name: value for name, value in second.items()}
    return {**first, **renamed}
