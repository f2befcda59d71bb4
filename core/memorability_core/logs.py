"""Logging as one JSON object per line, so that user-supplied text cannot forge a log entry."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

current_job_id: ContextVar[str | None] = ContextVar("current_job_id", default=None)


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "job": getattr(record, "job", current_job_id.get()),
            "message": record.getMessage(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})


def configure_logs(role: str, level: str) -> None:
    """Log JSON lines tagged with `role` to stderr, at `level` for this project and WARNING for libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(role))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("rq.worker").setLevel(logging.WARNING)
    for package in ("", "_api", "_core", "_scorer", "_worker"):
        logging.getLogger(f"memorability{package}").setLevel(level.upper())
