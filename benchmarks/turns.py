"""Jobs that take turns: their throughput, their shares, and the capacity that they need."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import arena_client as ac
from arena_cli.brokers import status_of
from arena_client.arena import runtime_of
from arena_client.memory import safe_points
from arena_client.runtime.turns import Use
from arena_core.sizes import MIB
from benchmarks import workloads
from benchmarks.harness import Row, at_least, at_most, compare, interleave, show

_SCRIPT = Path(__file__).with_name("plain_training.py")
_BATCH, _STEPS = 16384, 40


@contextlib.contextmanager
def broker(capacity: int, turn_seconds: float, device: str = "host") -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = f"{folder}/broker.sock"
        flags = [f"--device={device}", f"--socket={address}", f"--capacity={capacity}"]
        flags += [f"--turn-seconds={turn_seconds}", "--drain=0"]
        command = [sys.executable, "-m", "arena_broker", *flags]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                ac.connect(address, wait=60).close()
                yield address
            finally:
                process.kill()


class Trainer:
    """``plain_training.py`` under ``arena-broker run``, or with no address, on its own."""

    def __init__(self, address: str | None, batch: int, *flags: str) -> None:
        run = ["-m", "arena_cli", "run", f"--socket={address}", *flags] if address else []
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *run, str(_SCRIPT), str(batch)],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    @property
    def stderr(self) -> str:
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode()

    def begin(self, steps: int, *, last: bool = True) -> None:
        assert self.process.stdin
        print(steps, file=self.process.stdin, flush=True)
        if last:
            self.process.stdin.close()

    def read(self) -> list[str]:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"a trainer has failed:\n{self.stderr}")
        return line.split()

    def close(self) -> None:
        with self._errors, self.process:
            self.process.kill()


@contextlib.contextmanager
def trainers(address: str | None, batch: int, *flags: list[str]) -> Iterator[list[Trainer]]:
    """Start a trainer for each list of flags, and wait until all have imported PyTorch."""
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(contextlib.closing(Trainer(address, batch, *f))) for f in flags
        ]
        for each in started:
            each.read()
        yield started


def peak_of(address: str) -> int:
    return max(each.stats.peak_reserved_bytes for each in status_of(Path(address), 60).clients)


def throughput() -> list[Row]:
    with broker(512 * MIB, 1) as roomy, trainers(roomy, _BATCH, []) as (job,):
        job.begin(_STEPS, last=False)
        expected, peak = job.read(), peak_of(roomy)

    def seconds(address: str, way: str | None) -> float:
        def finish(job: Trainer) -> None:
            job.begin(_STEPS)
            assert job.read() == expected
            job.process.kill()

        flags = [f"--turns={way}"] if way else []
        with trainers(address, _BATCH, flags, flags) as jobs:
            began = time.perf_counter()
            with ThreadPoolExecutor(2 if way else 1) as pool:
                list(pool.map(finish, jobs))
            return time.perf_counter() - began

    ways = ("idle", "swap")
    with broker(peak * 3 // 2, 0.5) as address:
        trials = {way: lambda way=way: seconds(address, way) for way in (None, *ways)}
        times = interleave(trials, rounds=3, warm_up=0)
    beside = "two PyTorch jobs in `{}` turns of 0.5 s, within 1.5 times one's peak"
    return [
        compare("Time one after the other", beside.format(w), times[None], times[w], at_least(0.9))
        for w in ways
    ]


def shares(rounds: int = 15) -> Row:
    """Count over whole rounds, since the broker stretches a turn as switches get slower."""
    connected, done = threading.Barrier(4, timeout=60), threading.Event()

    def job(address: str) -> int:
        with ac.connect(address, timeout=60) as arena:
            steps = 0
            connected.wait()
            while not done.is_set():
                with arena.turn():
                    steps += not done.is_set()
                    block = arena.alloc(2 * MIB)
                    time.sleep(0.005)
                    block.free()
        return steps

    with broker(3 * MIB, 0.5) as address, ThreadPoolExecutor(4) as pool:
        jobs = pool.map(job, [address] * 4)
        try:
            while status_of(Path(address), 60).totals.turns <= 4 * rounds:
                time.sleep(0.1)
        finally:
            done.set()
        counts = sorted(jobs)
    work, detail = "Most steps of four equal jobs in turns", f"{counts} in {rounds} rounds"
    return Row(work, "the fewest", counts[-1] / counts[0], at_most(1.1), detail=detail)


def replay_twice(address: str, steps: int, *, swap: bool) -> int:
    """Replay two ``gpt2_adamw`` jobs as ``run --turns`` would run them, and count the turns."""
    recorded = workloads.recorded("gpt2_adamw")

    def job(_: int) -> None:
        beginning, cycle = workloads.looped(recorded)
        live: dict[int, Any] = {}
        with ac.connect(address, timeout=60) as arena:
            runtime, use = runtime_of(arena), Use(None, 120)
            runtime.turns.add(use)
            for step in itertools.chain([beginning], itertools.islice(cycle, steps)):
                for block, nbytes in step:
                    if nbytes > 0:
                        live[block] = arena.alloc(nbytes)
                    else:
                        live.pop(block).free()
                runtime.turns.note_step()
                safe_points.give_way(runtime, use.timeout, swap=swap)
                time.sleep(0.01)  # for the step's arithmetic

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(job, range(2)))
    return status_of(Path(address), 60).totals.turns


def capacity(mebibytes: int, way: str) -> Row:
    with broker(mebibytes * MIB, 0) as address:
        turns = replay_twice(address, 100, swap=way == "swap")
    work = f"Capacity in which two `gpt2_adamw` jobs finish 100 steps with `{way}`"
    return Row(work, "", mebibytes, detail=f"in {turns} turns", unit="MiB")


def run() -> list[Row]:
    return [*throughput(), shares(), capacity(926, "idle"), capacity(668, "swap")]


if __name__ == "__main__":
    show(run())
