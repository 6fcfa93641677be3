"""Runs a subcommand, or with none, the daemon."""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import TextIO

from arena_core.errors import ArenaError
from arena_core.findings import printable

# Each is a module here with ``main(arguments) -> int``, imported only when it is run.
_COMMANDS = {
    "demo": "train a network through a private broker, then plant the three bugs",
    "run": "run an unmodified NumPy, CuPy or PyTorch program on the broker",
    "report": "turn a recorded trace into an HTML page",
    "replay": "time a trace through a real broker",
    "export": "write a trace for PyTorch's memory viewer or Perfetto",
    "status": "show a broker's budget and clients",
    "top": "the same, live",
    "pause": "have a job give its memory back, at its next safe point",
    "resume": "let a paused job carry on",
    "buffers": "list or remove named buffers",
    "health": "exit with 0 if the broker is serving",
    "doctor": "check the driver, the extras and both kinds of handle",
}
_DRAWING = ("demo", "status", "top", "buffers")  # these write escape sequences of their own


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = arguments[0] if arguments and not arguments[0].startswith("-") else None
    if command is None:
        from arena_broker.daemon import main as daemon

        listing = "\n".join(f"  {name:9}{summary}" for name, summary in _COMMANDS.items())
        return daemon.main(arguments, epilog=f"commands (each takes --help):\n{listing}")
    if command not in _COMMANDS:
        known = ", ".join(_COMMANDS)
        print(f"arena-broker: {command!r} is not a command; they are {known}", file=sys.stderr)
        return 2
    if command == "run":  # the streams are the program's
        return _run(command, arguments[1:], _Escaping(sys.stderr))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the terminal's encoding lacks
    output = sys.stdout if command in _DRAWING else _Escaping(sys.stdout)
    with redirect_stdout(output), redirect_stderr(_Escaping(sys.stderr)) as errors:
        return _run(command, arguments[1:], errors)


def _run(command: str, arguments: Sequence[str], errors: _Escaping) -> int:
    try:
        status: int = importlib.import_module(f"arena_cli.{command}").main(arguments)
    except (ArenaError, OSError, ValueError) as error:
        print(f"arena-broker {command}: {error}", file=errors)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


class _Escaping(io.TextIOBase):
    """A stream that shows control characters, such as those in a file's name, as escapes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\n".join(map(printable, text.split("\n"))))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        """The stream is not this object's to flush or close when it is collected."""
