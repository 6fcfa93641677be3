"""Runs the benchmarks that need no GPU, into one result file."""

import argparse
import sys
from pathlib import Path

from benchmarks.results import Results, this_machine
from benchmarks.runner import ROOT, run_all

NAMES = (
    "pytorch",
    "numpy_programs",
    "standin",
    "allocation",
    "tightness",
    "transport",
    "clients",
    "attach",
    "resume",
    "turns",
)
_SECONDS_EACH = 900


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: under results/")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
    results = Results(this_machine())
    if results.busy:
        print(f"The load average is {results.load:.1f}, so expect wide spreads.")
    path = options.output or ROOT / "results" / f"bench-{results.started}.json"
    return run_all(dict.fromkeys(options.names or NAMES, _SECONDS_EACH), results, path)


if __name__ == "__main__":
    sys.exit(main())
