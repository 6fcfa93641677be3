"""Allocation traces: recording them, and reading them back. docs/traces.md has both formats."""

from arena_cli.traces.model import FREED, Trace, TraceError
from arena_cli.traces.reader import read_trace
from arena_cli.traces.recorder import Recorder

__all__ = ["FREED", "Recorder", "Trace", "TraceError", "read_trace"]
