"""The input and output files of the commands that take a trace."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from arena_cli.traces import Trace, read_trace


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="a file from `run --record`, a CSV of op,id,bytes, a PyTorch memory snapshot, "
        "a torch.profiler trace or an RMM log; gzipped or not",
    )
    parser.add_argument(
        "--trace-device",
        metavar="NAME",
        help="the device to read from a snapshot or a profile, such as cuda:1 or cpu; "
        "default: the one with the highest peak",
    )


def load_trace(options: argparse.Namespace) -> Trace:
    trace = read_trace(options.trace, device=options.trace_device)
    for note in trace.notes:
        print(f"note: {note}", file=sys.stderr)
    return trace


def check_output(output: Path, source: Path) -> None:
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the trace itself; choose another name for the output")


def write_output(path: Path, data: bytes) -> None:
    """Replace an ordinary file all at once, so that a full disk costs no earlier output."""
    if path.exists() and (not path.is_file() or os.path.samestat(path.stat(), os.fstat(1))):
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.getpid()}.arena-draft")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
    print(f"wrote {path}")
