"""The log of a command that serves: a line of JSON on stderr for each record."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", None) or {"event": "message", "message": record.getMessage()}
        traceback = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({"time": time, "level": record.levelname.lower(), **fields, **traceback})


@contextmanager
def service_log(level: str) -> Iterator[None]:
    """A program that has set up logging itself keeps its own handlers, and gets no second copy."""
    logger, handler = logging.getLogger("greenroom"), logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    earlier = logger.level
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier)
