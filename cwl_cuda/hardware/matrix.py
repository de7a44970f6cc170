"""Checking a link matrix, whichever file it came from."""

from collections.abc import Sequence

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.links import SELF


def check_matrix(
    rows: Sequence[Sequence[str]], places: Sequence[str]
) -> tuple[tuple[str, ...], ...]:
    """Return the matrix if it is square and symmetric; `places` has each row's file and line."""
    for index, (row, place) in enumerate(zip(rows, places, strict=True)):
        if len(row) != len(rows):
            raise CwlCudaError(
                f"{place}: the row of GPU {index} has {len(row)} links, and there are "
                f"{len(rows)} GPUs. Give one link for each GPU."
            )
        if [column for column, link in enumerate(row) if link == SELF] != [index]:
            raise CwlCudaError(
                f"{place}: the row of GPU {index} must have {SELF} in its own column and nowhere "
                "else. Check the order of the rows."
            )
        for other in range(index):
            if row[other] != rows[other][index]:
                raise CwlCudaError(
                    f"{place}: the matrix is not symmetric: GPU {index} to GPU {other} is "
                    f"{row[other]}, and GPU {other} to GPU {index} is {rows[other][index]}. "
                    "Correct one of them."
                )
    return tuple(map(tuple, rows))
