"""The command line of ``arena-broker run``."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from arena_cli.run import command
from arena_cli.run.features import FEATURES
from arena_cli.run.identity import is_stream, path_for_rank, printable, rank_in
from arena_core.parsing import parse_device
from arena_core.policy import debug_from_environment
from arena_proto.addresses import socket_path

FOUND_A_BUG = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arena-broker run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
        description="Run a program with NumPy, CuPy and PyTorch allocating from arenas. Each "
        "device that it uses gets one, on that device's running broker or on a private one. "
        "Under a COMMAND, such as torchrun, pytest or a shell script, every Python process is "
        "hooked. The children of a SCRIPT or a MODULE are hooked with --debug or --record.",
        epilog=f"The exit status is the program's, or {FOUND_A_BUG} if that is 0 and debug mode "
        "has a finding.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--poison", action="store_const", const=True, help="fill fresh and freed memory with NaN")
    add("--poison=nan", dest="poison", action="store_const", const="nan", help=argparse.SUPPRESS)
    add(
        "--poison=wide",
        dest="poison",
        action="store_const",
        const="wide",
        help="the same, with a pattern that is NaN in 16-bit and 8-bit floats too",
    )
    add("--debug", action="store_const", const=True, help="find bad reads and writes, and leaks")
    add("--findings", metavar="FILE", type=_output, help="write findings as JSON; implies --debug")
    add("--record", metavar="FILE", type=_output, help="write a trace for `report` or `replay`")
    add("--quota", metavar="SIZE", help="the most that each arena may hold, such as 8GiB")
    add("--name", help="what the broker calls the arenas (default: the program's name)")
    add("--no-children", action="store_true", help="leave a hooked process's children alone")
    for feature in FEATURES:
        feature.add_options(parser)
    where = parser.add_mutually_exclusive_group().add_argument
    where("--device", metavar="N|host", type=_device, help="serve this device and no other")
    where("--socket", metavar="PATH", help="use this broker and no other (ARENA_BROKER_SOCKET)")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _output(text: str) -> Path:
    """Refuse now what would fail after a long run. The program may also change directory."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    return path


def _device(text: str) -> str | None:
    with contextlib.suppress(ValueError):
        if not (name := parse_device(text)).startswith("GPU-"):
            return None if name == "auto" else name
    raise argparse.ArgumentTypeError(f"expected a GPU's number or host, not {text!r}")


def parse(arguments: Sequence[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """Return the options, with these added.

    Attributes:
        is_command: Whether ``program`` runs as a child, and not in this process.
        children: Whether the children of a hooked process are hooked.
        rank: This run's own rank, if a launcher has started one run for each.
    """
    parser = _parser()
    options = parser.parse_args(arguments)
    options.program = options.program[options.program[:1] == ["--"] :]
    if not options.program:
        parser.error("name a script, a command, or a module after -m")
    target = options.program[0]
    options.is_command = not options.is_module and not command.is_python_script(target)
    if not options.is_command:
        name = target if options.is_module else Path(target).absolute().name
        options.name = options.name or printable(name)
    elif launcher := command.find(target):
        options.program[:1] = launcher
    elif options.poison and target in ("nan", "wide"):
        parser.error(f"write the pattern as --poison={target}")
    else:
        parser.error(f"cannot open {target}: it is neither a readable file nor a command on PATH")

    if options.findings and options.findings == options.record:
        parser.error("--findings and --record need a file each")
    if options.is_command and options.record and is_stream(options.record):
        parser.error("with a command, --record needs a regular file: each process writes its own")
    if options.device is None:
        socket = options.socket or environ.get("ARENA_BROKER_SOCKET")
        options.socket = str(socket_path(socket)) if socket else None
    options.rank = rank_in(environ)
    options.findings = options.findings and path_for_rank(options.findings, options.rank)
    options.record = options.record and path_for_rank(options.record, options.rank)

    implied = options.findings or any(feature.implies_debug(options) for feature in FEATURES)
    if implied or (not options.debug and debug_from_environment(environ)):
        options.debug = True
    wanted = options.is_command or options.debug or options.record
    options.children = bool(wanted) and not options.no_children
    return options
