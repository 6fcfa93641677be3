"""Runs each benchmark in a fresh process, so that none inherits another's imports or memory."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import Row, show
from benchmarks.results import Results, read_row

ROOT = Path(__file__).resolve().parents[1]

# Each of these would change what is measured.
_SETTINGS = ("ARENA_BROKER_", "ZTENSOR_ARENA_", "TORCHLEAN_ARENA_")
_TORCH_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class BenchmarkError(Exception):
    pass


def collect(module: str, seconds: float, *arguments: str) -> list[Row]:
    """Return what the module's ``run(*arguments)`` does."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS + _TORCH_SETTINGS)}
    with tempfile.NamedTemporaryFile() as reply:
        command = [sys.executable, "-m", "benchmarks.runner", reply.name, module, *arguments]
        with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as child:
            try:
                status = child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise BenchmarkError(f"it did not finish in {seconds:g} s") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # and whatever it started
        if status:
            raise BenchmarkError(f"it ended with status {status}")
        return [read_row(fields) for fields in json.load(reply)]


def run_all(seconds_by_name: Mapping[str, float], results: Results, path: Path) -> int:
    """Run benchmarks into one file, and return the exit status. A missed target is no failure."""
    for name, seconds in seconds_by_name.items():
        print(f"\n== {name}", flush=True)
        try:
            results.sections[name] = collect(f"benchmarks.{name}", seconds)
            show(results.sections[name])
        except BenchmarkError as error:
            results.failures[name] = str(error)
        results.save(path)
    aimed = [row for rows in results.sections.values() for row in rows if row.target]
    missed, unmeasured = sum(r.missed for r in aimed), sum(r.value is None for r in aimed)
    met = len(aimed) - missed - unmeasured
    print(f"\nTargets: {met} met, {missed} missed, {unmeasured} not measured. Results: {path}")
    for name, failure in results.failures.items():
        print(f"{name} failed: {failure}", file=sys.stderr)
    return int(bool(results.failures))


if __name__ == "__main__":
    _, reply_path, name, *rest = sys.argv
    Path(reply_path).write_text(
        json.dumps([*map(asdict, importlib.import_module(name).run(*rest))])
    )
