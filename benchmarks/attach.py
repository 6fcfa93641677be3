"""Attaching weights beside loading them from a cached file, and publishing beside a copy."""

import contextlib
import mmap
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import arena_client as ac
from benchmarks.harness import Row, Trial, at_least, at_most, compare, interleave, show, timed

GIB = 1 << 30
ARRAYS = 128
SHAPE = (1024, GIB // ARRAYS // 4096)  # of float32
READERS = 4
PAGE_FLOATS = 1024

Weights = dict[str, np.ndarray[Any, Any]]


def attach(arena: ac.Arena) -> Weights:
    return {key: storage.numpy() for key, storage in arena.attach("weights").items()}


def load(path: Path) -> Weights:
    """Read ``.npy`` records straight into arrays, with no archive to check or unpack."""
    with path.open("rb") as file:
        return {f"layer{number}": np.load(file) for number in range(ARRAYS)}


def touched(weights: Weights) -> Weights:
    for array in weights.values():
        array.ravel()[::PAGE_FLOATS].sum()
    return weights


def until_ready(obtain: Callable[[], Weights], arena: ac.Arena) -> Trial:
    """Time the obtaining alone, and let go before the next trial."""

    def trial() -> float:
        began = time.perf_counter()
        weights = obtain()
        seconds = time.perf_counter() - began
        assert weights[f"layer{ARRAYS - 1}"][-1, -1] == ARRAYS - 1
        del weights
        arena.trim()
        return seconds

    return trial


def hold(address: str, pipe: Connection) -> None:
    with ac.connect(address, timeout=60) as arena:
        weights = touched(attach(arena))
        pipe.send(len(weights))
        pipe.recv()


@contextlib.contextmanager
def readers(address: str) -> Iterator[list[int]]:
    """Give the ids of processes that have each read every page of the weights."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(READERS)]
    processes = [context.Process(target=hold, args=(address, theirs)) for _, theirs in pipes]
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        assert [ours.recv() for ours, _ in pipes] == [ARRAYS] * READERS
        yield [process.pid or 0 for process in processes]
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


def shared_bytes(pid: int) -> int:
    """Return a process's proportional share of the shared memory that it has touched."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss_Shmem:")) * 1024


def publishing() -> list[Row]:
    """Each publish replaces a version, so each copy frees its memory too."""
    weights = {f"layer{n}": np.full(1 << 20, n, "float32") for n in range(12)}
    joined = np.concatenate(list(weights.values()))

    def copy_into_fresh_memory() -> None:
        with mmap.mmap(-1, joined.nbytes, mmap.MAP_PRIVATE) as memory:
            memory.write(joined.data)

    with ac.spawn("host", GIB, timeout=60) as arena:
        ways = {
            "publish": lambda: arena.publish("weights", weights),
            "fresh": copy_into_fresh_memory,
            "numpy": joined.copy,
        }
        times = interleave({name: timed(way, 5) for name, way in ways.items()})
    work, ours = "Publishing 48 MiB, over and over", times["publish"]
    return [
        compare(work, "a copy into fresh memory", ours, times["fresh"], at_most(1.25)),
        compare(work, "NumPy's copy, which asks for huge pages", ours, times["numpy"]),
    ]


def run() -> list[Row]:
    with ac.spawn("host", GIB, timeout=60) as arena, tempfile.TemporaryDirectory() as folder:
        weights = {f"layer{n}": np.full(SHAPE, n, "float32") for n in range(ARRAYS)}
        arena.publish("weights", weights)
        path = Path(folder, "weights.npy")
        with path.open("wb") as file:
            for array in weights.values():
                np.save(file, array)
        del weights, array

        with readers(arena.address) as pids:
            used = sum(map(shared_bytes, pids))
        ways = {
            "attach": lambda: attach(arena),
            "attach and touch": lambda: touched(attach(arena)),
            "load": lambda: load(path),
        }
        times = interleave({name: until_ready(way, arena) for name, way in ways.items()}, rounds=7)

    work = f"Loading 1 GiB in {ARRAYS} arrays from a cached file"
    return [
        compare(work, "attaching them", times["load"], times["attach"], at_least(50)),
        compare(
            work, "attaching and touching every page", times["load"], times["attach and touch"]
        ),
        Row(
            f"Memory of {READERS} processes attached to 1 GiB",
            "one copy",
            used / GIB,
            at_most(1.01),
            detail=f"{used / (1 << 20):,.0f} MiB by the kernel's count",
        ),
        *publishing(),
    ]


if __name__ == "__main__":
    show(run())
