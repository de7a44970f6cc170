"""--gpu-count fair: dividing the free GPUs among the steps that are ready."""

from collections.abc import Sequence

Span = tuple[int, int]  # the fewest GPUs and the most


def fair_count(free: int, own: Span, rivals: Sequence[Span]) -> int:
    """Return the most GPUs a step may take, so that each rival can get at most one fewer.

    Rivals are the other waiting steps. Each is counted with at least its Min and at most its Max.
    """
    low, high = own
    for count in range(min(high, free), low, -1):
        others = sum(max(least, min(most, count - 1)) for least, most in rivals)
        if count + others <= free:
            return count
    return low
