"""Runs the benchmarks that need a GPU, on GPU 0, into one result file."""

import argparse
import ctypes
import sys
from pathlib import Path

from arena_core.devices.cuda.device import CudaDevice
from arena_core.errors import ArenaError
from benchmarks.results import Results, this_machine
from benchmarks.runner import ROOT, BenchmarkError, collect, run_all

# The limits add up to less than eight minutes.
SECONDS = {"gpu.allocators": 110, "gpu.kernels": 40, "gpu.training": 300, "gpu.switching": 25}


def rehearse(names: list[str]) -> int:
    """Run the code at a tiny scale, and tell only which rows it reached."""
    for name in names:
        try:
            rows = collect(f"benchmarks.{name}", sum(SECONDS.values()), "rehearsal")
        except BenchmarkError as error:
            sys.exit(f"{name} failed: {error}")
        for row in rows:
            outcome = "ran" if row.value is not None else f"skipped ({row.detail})"
            print(f"{row.work} / {row.beside}: {outcome}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SECONDS)}")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: under results/")
    parser.add_argument("--rehearse", action="store_true", help="try the code; report no figures")
    options = parser.parse_args()
    names = options.names or list(SECONDS)
    if unknown := [name for name in names if name not in SECONDS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(SECONDS)}")
    try:
        device = CudaDevice("0")
    except ArenaError as error:
        sys.exit(f"These benchmarks need a GPU: {error}")
    if options.rehearse:
        return rehearse(names)
    if hasattr(ctypes.CDLL("libcuda.so.1"), "standin_calls"):
        sys.exit("This driver is the tests' stand-in, whose times mean nothing; try --rehearse")
    major, minor = divmod(device.driver("cuDriverGetVersion") // 10, 100)
    results = Results(f"{device.model} (a CUDA {major}.{minor} driver) and {this_machine()}")
    path = options.output or ROOT / "results" / f"gpu-bench-{results.started}.json"
    return run_all({name: SECONDS[name] for name in names}, results, path)


if __name__ == "__main__":
    sys.exit(main())
