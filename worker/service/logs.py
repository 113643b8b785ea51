"""Logs of the long-lived processes. They name batches and lines, and never hold a prompt or a secret."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import IO, Any

from haloq.api.wire.errors import HaloqError

RESULT_LOG = "haloq.results"
_EVERY_RECORD = {*vars(logging.makeLogRecord({})), "message", "color_message"}


def start_logging() -> None:
    """Each entry is a line of JSON, or of text on a terminal. What `extra` gives becomes its fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TextLines() if sys.stderr.isatty() else _JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("haloq").setLevel(logging.INFO)
    # Celery's logs quote the arguments of tasks, and the worker itself reports an outage of Redis.
    for name in ("celery", "kombu"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def divert_worker_log(stream: IO[str] | None) -> None:
    """For a worker within a command, which has its own words for the user and a file with every result."""
    handler = logging.StreamHandler(stream) if stream else logging.NullHandler()
    handler.setFormatter(_JsonLines())
    for name, level in ((__package__, logging.INFO), (RESULT_LOG, logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def worker_failure(error: Exception) -> HaloqError:
    """Words what has ended a worker. If that was unforeseen, the log gets its place."""
    if isinstance(error, HaloqError):
        return error
    logging.getLogger(__name__).error("the worker failed with %s", describe_without_text(error))
    return HaloqError(f"the worker failed with {type(error).__name__}")


def describe_without_text(error: BaseException) -> str:
    """An unforeseen error's message may quote a prompt, so a log gets only its kind and its place."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
        }
        return json.dumps(entry | _fields(record), default=str)


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={json.dumps(value, default=str)}" for name, value in _fields(record).items())
        return " ".join([self.formatTime(record), record.levelname, _message(record), *fields])


def _message(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    return record.getMessage().strip() + (f": {describe_without_text(error)}" if error else "")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _EVERY_RECORD}
