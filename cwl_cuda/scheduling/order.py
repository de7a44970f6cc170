"""The order in which ready steps start."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Rank(NamedTuple):
    """A step's priority. The lowest rank starts first, and ties go to the earliest step."""

    tier: tuple[bool, bool, int] = (True, True, 0)
    sample: int = 0  # under --samples, the order in which the samples began
    smallness: float = -math.inf


def rank_of(
    *, repeated: bool, gpu: bool, depth: int, sample: int = 0, size: float = math.inf
) -> Rank:
    """Rank retries first, then GPU steps, deeper steps, earlier samples, and then large inputs."""
    return Rank((not repeated, not gpu, -depth), sample, -size)


class SizeOrder:
    """Sorts a scatter's steps by the sizes of their inputs. One of unknown size keeps its place."""

    def __init__(self) -> None:
        self._smallest: dict[Hashable, float] = {}

    def arrange(self, tool: Hashable, sizes: Sequence[int | None]) -> list[tuple[int, float]]:
        """Return the steps' positions in their new order, each with the size to rank it by.

        An unknown size counts as the smallest of the tool's that came before it.
        """
        known = ((size, at) for at, size in enumerate(sizes) if size is not None)
        largest_first = iter(sorted(known, key=lambda pair: -pair[0]))
        arranged: list[tuple[int, float]] = []
        smallest = self._smallest.get(tool, math.inf)
        for at, size in enumerate(sizes):
            if size is None:
                arranged.append((at, smallest))
            else:
                size, at = next(largest_first)
                arranged.append((at, size))
                smallest = min(smallest, size)
        self._smallest[tool] = smallest
        return arranged
