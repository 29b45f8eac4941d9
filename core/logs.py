"""Log lines, as text or as JSON, each with the id of the request that it is about."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""A sync request's `x-request-id`, or the `request_id` of a batch. Tasks and threads inherit it when they start."""

request_log = logging.getLogger("slackwater.requests")
"""One line for each request, with `extra={"fields": ...}`. It is on only with the JSON format."""


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {record.message}"
        return f"{line} [{about}]" if (about := request_id.get()) else line


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def start_logging(log_format: str, role: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(role) if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("slackwater").setLevel(logging.INFO)
    request_log.setLevel(logging.INFO if log_format == "json" else logging.WARNING)
