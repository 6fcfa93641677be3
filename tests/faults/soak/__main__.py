"""Kill and stop clients and brokers at random, and check that nobody else is hurt.

SIGTERM ends a run early, with its last checks and its figures.
"""

import argparse
import dataclasses
import os
import signal
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy starts a thread for each core

from tests.faults.soak.plan import Plan, require_every_state, table
from tests.faults.soak.run import Run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    for field in dataclasses.fields(Plan):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    began = time.monotonic()
    with Run(Plan(**vars(parser.parse_args()))) as run:
        signal.signal(signal.SIGTERM, lambda *_: run.cut_short())
        try:
            figures = run.execute()
        finally:
            print(table(run.hits))
    for name, figure in figures.items():
        print(f"{name}: {figure}")
    print(f"seconds: {time.monotonic() - began:.0f}, and {sum(os.times()[:4]):.0f} of CPU time")
    assert not run.deck, f"the run was stopped with {len(run.deck)} faults still to deal"
    require_every_state(run.hits)
    print("every promise held")


if __name__ == "__main__":
    sys.exit(main())
