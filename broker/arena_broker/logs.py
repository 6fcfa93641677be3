"""The broker's log: one line for each event, as text or as JSON."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import threading
from datetime import datetime, timezone

_BACKLOG_LINES = 10_000
_FLUSH_SECONDS = 1.0

_log = logging.getLogger("arena.broker")


def info(event: str, message: str, **fields: object) -> None:
    """Log an event. Text shows the message; JSON adds the event's name and its fields."""
    _log.info(message, extra={"event": event, "fields": fields})


def warning(event: str, message: str, **fields: object) -> None:
    _log.warning(message, extra={"event": event, "fields": fields})


def error(event: str, message: str, cause: BaseException | None = None, **fields: object) -> None:
    _log.error(message, exc_info=cause, extra={"event": event, "fields": fields})


def configure(log_format: str) -> None:
    handler = BackgroundHandler(2)
    if log_format == "json":
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )
    logging.captureWarnings(True)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", "other"),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class BackgroundHandler(logging.Handler):
    """Writes on its own thread, so that a pipe which nobody reads costs lines and not service."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(_BACKLOG_LINES)
        threading.Thread(target=self._write, name="arena-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(self._fd, line) :]
