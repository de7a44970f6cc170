"""Delaying cwltool's messages about a failed job, until it is known whether it is retried."""

import logging
import threading
from collections.abc import Iterable

_LOGGERS = [logging.getLogger(name) for name in ("cwltool", "cwl_utils")]
_thread = threading.local()


def hold(records: list[logging.LogRecord] | None) -> None:
    """Put cwltool's warnings and errors from this thread into a list; with None, log them again."""
    for logger in _LOGGERS:
        logger.addFilter(_is_let_through)
    _thread.records = records


def release(records: Iterable[logging.LogRecord]) -> None:
    """Log what was held."""
    for record in records:
        logging.getLogger(record.name).handle(record)


def _is_let_through(record: logging.LogRecord) -> bool:
    records = getattr(_thread, "records", None) if record.levelno >= logging.WARNING else None
    if records is not None:
        records.append(record)
    return records is None
