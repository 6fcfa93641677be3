"""``arena-broker export``: writes a trace for PyTorch's memory viewer or for Perfetto."""

from __future__ import annotations

import argparse
import gzip
from collections.abc import Sequence
from pathlib import Path

from arena_cli.trace_files import add_trace_arguments, check_output, load_trace, write_output
from arena_client.tracing.interop import to_perfetto, to_snapshot

_FORMATS = {"snapshot": to_snapshot.export, "perfetto": to_perfetto.export}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="arena-broker export",
        description="Write a trace for pytorch.org/memory_viz (snapshot) or ui.perfetto.dev.",
        allow_abbrev=False,
    )
    add_trace_arguments(parser)
    add = parser.add_argument
    add("--to", choices=tuple(_FORMATS), required=True, help="the format to write")
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="gzipped if named *.gz")
    options = parser.parse_args(arguments)
    check_output(options.output, Path(options.trace))
    data = _FORMATS[options.to](load_trace(options))
    if options.output.suffix == ".gz":
        data = gzip.compress(data, 6, mtime=0)
    write_output(options.output, data)
    return 0
