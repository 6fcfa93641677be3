"""The broker's log: one line for each event, as text or as JSON."""

from __future__ import annotations

import contextlib
import json
import logging
import queue
from datetime import datetime, timezone
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from types import SimpleNamespace
from typing import Any

from arena_core.findings import printable

_BACKLOG_LINES = 10_000
_FLUSH_SECONDS = 1.0

_log = logging.getLogger("arena.broker")


def _event(level: int, event: str, message: str, cause: Any = None, **fields: object) -> None:
    """Log an event. Text shows the message; JSON adds the event's name and its fields."""
    _log.log(level, printable(message), exc_info=cause, extra={"event": event, "fields": fields})


info = partial(_event, logging.INFO)
warning = partial(_event, logging.WARNING)
error = partial(_event, logging.ERROR)


def configure(log_format: str) -> None:
    handler = BackgroundHandler(2)
    if log_format == "json":
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )
    logging.captureWarnings(True)
    # gRPC logs this, with a traceback, when a client hangs up while an answer is being sent.
    handler.addFilter(lambda record: not str(record.msg).startswith("ExecuteBatchError raised"))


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


class BackgroundHandler(QueueHandler):
    """Writes on its own thread. If nobody reads the log, lines are dropped and serving goes on."""

    def __init__(self, fd: int) -> None:
        self._backlog: queue.Queue[logging.LogRecord] = queue.Queue(_BACKLOG_LINES)
        super().__init__(self._backlog)
        self._fd = fd
        # A StreamHandler is not used, because logging.shutdown() waits for ever on a blocked one.
        writer: Any = SimpleNamespace(handle=self._write)
        QueueListener(self._backlog, writer).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            super().enqueue(record)

    def flush(self) -> None:
        with (written := self._backlog.all_tasks_done):
            written.wait_for(lambda: not self._backlog.unfinished_tasks, _FLUSH_SECONDS)

    def _write(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), open(self._fd, "wb", closefd=False) as file:
            file.write(f"{record.msg}\n".encode(errors="backslashreplace"))
