"""Changing where the log messages of one thread go.

cwltool's complaints about a failed job are held, until it is known whether the job is retried.
Under --samples, most messages are diverted from the terminal to the step's own log.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator

from cwl_cuda.base.log import logger as own_logger

Divert = Callable[[logging.LogRecord], bool]  # takes a message, and says whether to log it too

_LOGGERS = [own_logger, *map(logging.getLogger, ("cwltool", "cwl_utils"))]
_thread = threading.local()


def hold(records: list[logging.LogRecord] | None) -> None:
    """Put cwltool's warnings and errors from this thread into a list; with None, log them again."""
    _install()
    _thread.records = records


def release(records: Iterable[logging.LogRecord]) -> None:
    """Log what was held."""
    for record in records:
        logging.getLogger(record.name).handle(record)


@contextlib.contextmanager
def diverted(divert: Divert) -> Iterator[None]:
    """Show every message of this thread to `divert` first."""
    _install()
    before, _thread.divert = getattr(_thread, "divert", None), divert
    try:
        yield
    finally:
        _thread.divert = before


def _install() -> None:
    for logger in _LOGGERS:
        logger.addFilter(_is_let_through)


def _is_let_through(record: logging.LogRecord) -> bool:
    if (divert := getattr(_thread, "divert", None)) and not divert(record):
        return False
    records = getattr(_thread, "records", None)
    if records is None or record.levelno < logging.WARNING or record.name == own_logger.name:
        return True
    records.append(record)
    return False
