"""Printing for people and for programs."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cwl_cuda.base.log import printable


def print_json(content: Any) -> None:
    """Print JSON."""
    print(json.dumps(content, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures_from: int = 99
) -> None:
    """Print a table. Cells are never read as markup, and lines are wrapped only on a terminal."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column, heading in enumerate(headings):
        table.add_column(
            heading, justify="right" if column >= figures_from else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def or_dash(value: object, unit: str = "") -> str:
    """Return a value's text, or a dash for what is not known."""
    return "-" if value in (None, "") else f"{value}{unit}"
