"""``arena-broker report``: turns a trace into one self-contained HTML page."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from arena_cli.trace_files import add_trace_arguments, check_output, load_trace, write_output

_SUFFIXES = re.compile(r"(?<=.)(\.(csv|tsv|txt|trace|log|json|pickle|pkl))?(\.gz)?$")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="arena-broker report",
        description="Draw a trace as one HTML page that needs no network.",
        allow_abbrev=False,
    )
    add_trace_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="default: TRACE's name with .html")
    options = parser.parse_args(arguments)
    source = Path(options.trace)
    trace = load_trace(options)
    stem = _SUFFIXES.sub("", source.name, count=1)
    output = Path(options.output or source.with_name(f"{stem}.html"))
    check_output(output, source)

    from arena_cli.report.page import render  # slow to import, so after all that can be refused

    # A file's name need not be valid Unicode.
    write_output(output, render(trace, source.name).encode(errors="backslashreplace"))
    return 0
