"""Runs the programs that exit and fork many times, and checks every status."""

import argparse
from pathlib import Path

from tests.faults.interrupts.endings import STATUS
from tests.support.brokers import Broker
from tests.support.programs import output, python, run

HERE = Path(__file__).parent

# The work, the flags of `run` or None for a program with its own arena, and the share of the runs.
ENDINGS = {
    "lease": ("lease", None, 0.12),
    "rpc": ("rpc", None, 0.12),
    "poison": ("poison", None, 0.16),
    "debug": ("debug", None, 0.16),
    "run-numpy": ("numpy", [], 0.16),
    "run-debug-numpy": ("numpy", ["--debug"], 0.16),
    "run-torch": ("torch", [], 0.06),
    "run-debug-torch": ("torch", ["--debug"], 0.06),
}
_RUNS_IN_ONE_PROGRAM = 50


def launch(broker, flags, program, *arguments):
    if flags is None:
        return python(HERE / program, *arguments, broker.socket)
    return run(*flags, f"--socket={broker.socket}", HERE / program, *arguments)


def check_endings(broker, name, runs):
    """With ``runs`` of 0 the program does not fork, and so exits as the whole job."""
    work, flags, _ = ENDINGS[name]
    done = launch(broker, flags, "endings.py", work, runs)
    wanted = (0, f"{ {STATUS: runs} }\n") if runs else (STATUS, "")
    assert (done.returncode, done.stdout) == wanted, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr


def check_children(broker, flags, runs):
    done = launch(broker, flags, "children.py", runs)
    assert output(done) == f"{ {0: 3 * runs} }\n", done.stdout + done.stderr
    assert all("arena-broker run" in line for line in done.stderr.splitlines()[:1]), done.stderr


def in_pieces(runs):
    return [min(left, _RUNS_IN_ONE_PROGRAM) for left in range(runs, 0, -_RUNS_IN_ONE_PROGRAM)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*ENDINGS, "children"])
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    with Broker() as broker:
        for name in options.parts:
            if name == "children":
                for runs in in_pieces(options.runs):
                    check_children(broker, None, runs)
                    print(f"children: {runs} of each of three kinds were unharmed", flush=True)
                continue
            share = round(options.runs * ENDINGS[name][2])
            for runs in [0, *in_pieces(share)]:
                check_endings(broker, name, runs)
                print(f"{name}: {runs or 1} exit(s) had the program's status", flush=True)


if __name__ == "__main__":
    main()
