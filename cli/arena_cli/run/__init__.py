"""``arena-broker run``: runs an unmodified program with its frameworks allocating from arenas."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from arena_cli.run import program, summary
from arena_cli.run.arenas import HOST, Arenas
from arena_cli.run.features import FEATURES
from arena_cli.run.frameworks import Frameworks
from arena_core.parsing import parse_device
from arena_core.policy import debug_from_environment

FOUND_A_BUG = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arena-broker run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a Python program with NumPy, CuPy and PyTorch allocating from arenas. "
        "Each device that it uses gets one, on that device's running broker or on a private one.",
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
    add("--debug", action="store_const", const=True, help="find stale writes, overruns and leaks")
    add("--findings", metavar="FILE", type=_output, help="write findings as JSON; implies --debug")
    add("--record", metavar="FILE", type=_output, help="write a trace for `report` or `replay`")
    add("--quota", metavar="SIZE", help="the most that each arena may hold, such as 8GiB")
    add("--name", help="what the broker calls the arenas (default: the program's name)")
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


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.program[options.program[:1] == ["--"] :]
    if not command:
        parser.error("name a script, or a module after -m")
    if not options.is_module and not os.access(command[0], os.R_OK):
        if options.poison and command[0] in ("nan", "wide"):
            parser.error(f"write the pattern as --poison={command[0]}")
        parser.error(f"cannot open {command[0]}; run takes a Python script, or -m and a module")
    if options.findings:
        summary.require_replaceable(options.findings)
        if options.findings == options.record:
            parser.error("--findings and --record need a file each")

    if (
        options.findings
        or any(feature.implies_debug(options) for feature in FEATURES)
        or (options.debug is None and debug_from_environment(os.environ))
    ):
        options.debug = True

    # These are the defaults of any arena that the program opens itself.
    if options.debug:
        os.environ["ARENA_BROKER_DEBUG"] = "1"
    if options.poison:
        os.environ["ARENA_BROKER_POISON"] = "1" if options.poison is True else options.poison

    pid = os.getpid()
    features = [feature(options) for feature in FEATURES]
    arenas = Arenas(
        os.environ,
        features,
        socket=options.socket,
        device=options.device,
        record=options.record,
        name=options.name or program.name_of(command[0], options.is_module),
        quota=options.quota,
        poison=options.poison,
        debug=options.debug,
    )
    frameworks = Frameworks(arenas, features, os.environ, host_chosen=options.device == HOST)
    frameworks.hook_on_import()
    status = program.run(command, options.is_module)
    if os.getpid() != pid:  # a child of a bare fork() has run off the end of the program
        return status

    for feature in features:
        feature.concluded()
    outcomes = arenas.conclude()
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    notes = [*frameworks.notes(), *(note for feature in features for note in feature.notes())]
    program.print_last(summary.describe(outcomes, notes))
    if options.findings:
        summary.write_findings(options.findings, findings)
    failed = any(outcome.errors for outcome in outcomes)
    return status or (FOUND_A_BUG if findings else int(failed))
