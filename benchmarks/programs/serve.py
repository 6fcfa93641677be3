"""Runs one round of a program for each line of input, and prints what that took.

``python -m benchmarks.programs.serve MODULE FUNCTION`` calls the function once. It returns the
round, which in turn returns a value that must be the same under every allocator.
"""

import importlib
import json
import resource
import sys
import time


def main() -> None:
    module, function = sys.argv[1:]
    one_round = getattr(importlib.import_module(f"benchmarks.programs.{module}"), function)()
    for _ in sys.stdin:
        start = time.perf_counter()
        result = one_round()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([seconds, peak, result]), flush=True)


if __name__ == "__main__":
    main()
