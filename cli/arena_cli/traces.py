"""The public names of the tracing library, which is ``arena_client.tracing``."""

from arena_client.tracing.format import FREED, Trace, TraceError
from arena_client.tracing.reader import read_trace
from arena_client.tracing.recorder import Recorder

__all__ = ["FREED", "Recorder", "Trace", "TraceError", "read_trace"]
