"""Kill and stop clients and brokers at random, and check that nobody else is hurt."""

import argparse
import dataclasses
import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy starts a thread for each core

from tests.faults.soak.run import Plan, Run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    for field in dataclasses.fields(Plan):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    with Run(Plan(**vars(parser.parse_args()))) as run:
        for name, figure in run.execute().items():
            print(f"{name}: {figure}")
    print("every promise held")


if __name__ == "__main__":
    sys.exit(main())
