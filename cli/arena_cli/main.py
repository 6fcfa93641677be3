"""Runs a subcommand, or with none, the daemon."""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Sequence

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
    from arena_core.errors import ArenaError
    from arena_core.findings import printable

    # A terminal shows what its encoding lacks as escapes. Under `run`, it is the program's.
    if command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = importlib.import_module(f"arena_cli.{command}").main(arguments[1:])
    except (ArenaError, OSError, ValueError) as error:
        lines = f"arena-broker {command}: {error}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
