"""Runs one of ``benchmarks.programs`` in several ways at once, a round of each in turn.

Every process stays up, so start-up is left out. One that waits for its turn is stopped, so that
its spinning threads and its background work take nothing from the others.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from benchmarks.harness import interleave


@dataclass(frozen=True)
class Way:
    """Python's arguments in front of the program's, and extra environment variables."""

    prefix: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    python: Sequence[str] = (sys.executable,)


def under_run(*options: str) -> Way:
    return Way(["-m", "arena_cli", "run", "--device=host", *options])


class Job:
    def __init__(self, process: "subprocess.Popen[str]", errors: IO[str]) -> None:
        self._process, self._errors = process, errors
        self.seconds: list[float] = []
        self.peak_resident_bytes = 0
        self.results: list[Any] = []

    def one_round(self) -> float:
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        print(file=process.stdin, flush=True)
        reply = process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        if not reply:
            self._errors.seek(0)
            raise RuntimeError(f"the program failed:\n{self._errors.read()}")
        seconds, self.peak_resident_bytes, result = json.loads(reply)
        self.results.append(result)
        return float(seconds)


@contextlib.contextmanager
def _started(program: str, way: Way, threads: int) -> Iterator[Job]:
    command = [*way.python, *way.prefix, "-m", "benchmarks.programs.serve", *program.split(".")]
    env = os.environ | {"OMP_NUM_THREADS": str(threads)} | dict(way.env)
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=errors, text=True
        ) as process,
    ):
        try:
            yield Job(process, errors)
        finally:
            process.send_signal(signal.SIGCONT)
            process.communicate()
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"the program ended with a fault or a finding:\n{errors.read()}")


def race(
    program: str, ways: Mapping[str, Way], rounds: int, *, warm_up: int = 2, threads: int = 1
) -> dict[str, Job]:
    """Time ``MODULE.FUNCTION`` in each way, and require the same results from all."""
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(_started(program, way, threads)) for name, way in ways.items()
        }
        times = interleave({name: job.one_round for name, job in jobs.items()}, rounds, warm_up)
    first = next(iter(jobs.values()))
    for name, job in jobs.items():
        job.seconds = times[name]
        if job.results != first.results:
            raise RuntimeError(f"{program} gave other results with {name}")
    return jobs
