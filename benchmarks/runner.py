"""Runs each benchmark in a fresh process, so that none inherits another's imports or memory."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import Row, show
from benchmarks.results import Results, read_row

ROOT = Path(__file__).resolve().parents[1]

# Each of these would change what is measured.
_SETTINGS = ("ARENA_BROKER_", "ZTENSOR_ARENA_", "TORCHLEAN_ARENA_")
_TORCH_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_POLL_SECONDS = 0.25


class BenchmarkError(Exception):
    pass


def rows_of(module: str, seconds: float, *arguments: str) -> Iterator[Row]:
    """Yield the rows of the module's ``run(*arguments)`` as they come, and then raise any error."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS + _TORCH_SETTINGS)}
    deadline, status, unread = time.monotonic() + seconds, None, b""
    with tempfile.NamedTemporaryFile(buffering=0) as reply:
        command = [sys.executable, "-m", "benchmarks.runner", reply.name, module, *arguments]
        with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as child:
            try:
                while status is None and time.monotonic() < deadline:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = child.wait(_POLL_SECONDS)
                    *lines, unread = (unread + reply.read()).split(b"\n")
                    yield from (read_row(json.loads(line)) for line in lines)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # and whatever it started
    if status is None:
        raise BenchmarkError(f"it did not finish in {seconds:g} s")
    if status:
        raise BenchmarkError(f"it ended with status {status}")


def collect(module: str, seconds: float, *arguments: str) -> list[Row]:
    return list(rows_of(module, seconds, *arguments))


def run_all(seconds_by_name: Mapping[str, float], results: Results, path: Path) -> int:
    """Run benchmarks into one file, and return the exit status. A missed target is no failure."""
    for name, seconds in seconds_by_name.items():
        print(f"\n== {name}", flush=True)
        try:
            for row in rows_of(f"benchmarks.{name}", seconds):
                results.sections.setdefault(name, []).append(row)
                results.save(path)  # a later row may hang the GPU, or the machine
        except BenchmarkError as error:
            results.failures[name] = str(error)
        results.save(path)
        if name in results.sections:
            show(results.sections[name])
    aimed = [row for rows in results.sections.values() for row in rows if row.target]
    missed, unmeasured = sum(r.missed for r in aimed), sum(r.value is None for r in aimed)
    met = len(aimed) - missed - unmeasured
    print(f"\nTargets: {met} met, {missed} missed, {unmeasured} not measured. Results: {path}")
    for name, failure in results.failures.items():
        print(f"{name} failed: {failure}", file=sys.stderr)
    return int(bool(results.failures))


if __name__ == "__main__":
    _, reply_path, name, *rest = sys.argv
    with open(reply_path, "a") as replies:
        for each in importlib.import_module(name).run(*rest):
            print(json.dumps(asdict(each)), file=replies, flush=True)
