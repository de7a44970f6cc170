"""Reading a sample sheet into a header and rows, as spreadsheets and people save it."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cwl_cuda.base.errors import CwlCudaError

NAME_COLUMN = "sample"
_MOST_BYTES, _MOST_ROWS = 50_000_000, 100_000
_MOST_TITLE_LINES = 100
_SEPARATORS = "\t,;|"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx and .ods begin, and how .xls does
_SAVE_AS_CSV = 'In the spreadsheet program, choose "Save As" and the type "CSV UTF-8".'


class Row(NamedTuple):
    """One row, with the number that a spreadsheet shows for it."""

    number: int
    cells: list[str]


class Table(NamedTuple):
    """A sheet's header, and its rows that are not empty."""

    header: Row
    rows: list[Row]


def read_table(path: str, expected: Collection[str]) -> Table:
    """Read a CSV or TSV file. `expected` are names that its header is likely to have."""
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    start, separator = _find_header(path, lines, {name.casefold() for name in expected})
    rows = (row for row in _rows(path, lines[start:], separator, start + 1) if any(row.cells))
    header = next(rows)
    table = Table(header, list(itertools.islice(rows, _MOST_ROWS + 1)))
    if len(table.rows) > _MOST_ROWS:
        raise CwlCudaError(f"{path}: the sheet has more than {_MOST_ROWS:,} rows. Split it.")
    # Sheets that were joined with `cat` repeat the header.
    return Table(header, [row for row in table.rows if row.cells != header.cells])


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise CwlCudaError(f"{path}: cannot read the sheet: {error.strerror}.") from error
    if data.startswith(_WORKBOOKS):
        raise CwlCudaError(f"{path}: this is a workbook, and not CSV or TSV. {_SAVE_AS_CSV}")
    if len(data) > _MOST_BYTES:
        raise CwlCudaError(f"{path}: the sheet is larger than 50 MB. Is it the right file?")
    import ftfy  # slow to import, and most runs have no sheet

    text = ftfy.guess_bytes(data)[0].replace("\ufeff", "")
    if "\0" in text:
        raise CwlCudaError(f"{path}: the sheet is not a text file. {_SAVE_AS_CSV}")
    return text


def _find_header(path: str, lines: list[str], expected: set[str]) -> tuple[int, str]:
    """Return the header's line and the separator. A title above the header is passed over."""
    best, found = (0, 0), None
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in _SEPARATORS:
            names = {cell.strip(' "\n\xa0\t').casefold() for cell in line.split(separator)} - {""}
            score = (len(names & expected) + 1, len(names))
            if NAME_COLUMN in names and (score[0] > best[0] or (best[1] == 1 and score > best)):
                best, found = score, (number, separator)
    if found is None:
        first = next((line.strip() for line in lines if line.strip()), None)
        raise CwlCudaError(
            f"{path}: the sheet {f'begins with {first!r}' if first else 'is empty'}. It needs a "
            f"header with a column called {NAME_COLUMN}, and commas or tabs between the columns."
        )
    if best[1] == 1:  # the header has one column, so it does not show the separator
        return found[0], next((each for each in _SEPARATORS if each in lines[found[0]]), ",")
    return found


def _rows(path: str, lines: list[str], separator: str, number: int) -> Iterator[Row]:
    space_after_quote = re.compile(rf'" +(?={re.escape(separator)}|$)')
    tidied = (space_after_quote.sub('"', line) for line in lines)
    try:
        for cells in csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True):
            yield Row(number, [cell.strip() for cell in cells])
            number += 1
    except csv.Error as error:
        raise CwlCudaError(
            f"{path}, row {number}: the row cannot be read ({error}). Check that each quotation "
            "mark at the start of a cell has a partner at the end of that cell."
        ) from error
