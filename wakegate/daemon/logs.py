"""Structured logs on standard error: JSON lines, or columns on a terminal."""

import logging
import sys

import structlog
from pydantic_core import to_json


def configure(level: str) -> None:
    # Tracebacks never show local variables, which may hold secrets and rows.
    columns = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    lines = structlog.processors.JSONRenderer(lambda event, **_: to_json(event, fallback=str).decode())
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            *([columns] if sys.stderr.isatty() else [structlog.processors.format_exc_info, lines]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # Libraries log URLs with their tokens. Their faults reach this log as exceptions, with the cause cleaned.
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)
    for name in ("uvicorn.error", "asyncio"):
        logging.getLogger(name).handlers = [_Relay(logging.ERROR)]


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().strip().partition("\n")[0]
        structlog.get_logger().error(
            "library_error", library=record.name, cause=message, exc_info=record.exc_info
        )
