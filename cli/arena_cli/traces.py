"""The public names of the tracing library, which is ``arena_client.tracing``."""

from __future__ import annotations

import os

from arena_client.arena import Arena, runtime_of
from arena_client.tracing import recorder
from arena_client.tracing.format import FREED, Trace, TraceError
from arena_client.tracing.reader import read_trace

__all__ = ["FREED", "Recorder", "Trace", "TraceError", "read_trace"]


class Recorder(recorder.Recorder):
    """Records an arena to a file, from now until ``close()`` or until the arena closes."""

    def __init__(self, arena: Arena, path: str | os.PathLike[str]) -> None:
        super().__init__(runtime_of(arena), path)
