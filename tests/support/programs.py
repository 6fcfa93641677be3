"""Runs programs in child processes, plainly or under ``arena-broker run``."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def python(*arguments, env=None, **options):
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**(env or os.environ), **quiet},
        capture_output=True,
        text=True,
        timeout=170,
        **options,
    )


def run(*arguments, **options):
    return python("-m", "arena_cli", "run", *arguments, **options)


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
