"""``arena-broker report``: turns a trace into one self-contained HTML page."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from arena_cli.traces import read_trace


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="arena-broker report",
        description="Draw a trace as one HTML page that needs no network.",
        allow_abbrev=False,
    )
    parser.add_argument("trace", metavar="FILE", help="from `run --record`, or a plain trace")
    parser.add_argument("-o", "--output", metavar="OUT", help="default: FILE's name with .html")
    options = parser.parse_args(arguments)
    source = Path(options.trace)
    trace = read_trace(source)
    stem = re.sub(r"(?<=.)(\.(csv|tsv|txt|trace))?(\.gz)?$", "", source.name, count=1)
    output = Path(options.output or source.with_name(f"{stem}.html"))
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the trace itself; choose another name for the page")

    from arena_cli.report.page import render  # slow to import, so after all that can be refused

    # A file's name need not be valid Unicode.
    _write(output, render(trace, source.name).encode(errors="backslashreplace"))
    if output.is_file() and not _is_standard_output(output):
        print(f"wrote {output}")
    return 0


def _is_standard_output(path: Path) -> bool:
    return os.path.samestat(path.stat(), os.fstat(1))


def _write(path: Path, page: bytes) -> None:
    """Replace an ordinary file all at once, so that a full disk costs no earlier page."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(page)
        return
    draft = path.with_name(f".{os.getpid()}.arena-report")
    try:
        draft.write_bytes(page)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
