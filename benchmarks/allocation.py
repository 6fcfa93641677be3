"""What an allocation costs from Python, beside CuPy's pool and NumPy."""

import time
from functools import partial

import numpy as np

import arena_client as ac
from arena_core.sizes import KIB, MIB
from benchmarks import peers, pools, workloads
from benchmarks.harness import Row, Trial, at_most, compare, interleave, show, size_name, timed

SIZES = (256, 4 * KIB, 64 * MIB)
_SHAPES = ((8, 8), (64, 64), (512, 512), (4096, 4096))
_ROUNDS = 401  # of short trials, so that few are interrupted


def beside_cupy(arena: ac.Arena) -> list[Row]:
    cupy = peers.import_cupy()

    def fresh_pool() -> dict[str, pools.Pool]:  # one size alone is its best case: it never splits
        return {"CuPy's pool": pools.of_cupy(peers.memory_pool(cupy))}

    rows = []
    for nbytes in SIZES:
        rows += pools.time_pairs(arena, fresh_pool(), nbytes, at_most(0.3), _ROUNDS)
    for name in workloads.TRACES:
        rows += pools.time_trace(arena, fresh_pool(), name, at_most(0.5), 31)
    return rows


def _empty(function: object, shape: tuple[int, int]) -> tuple[Trial, str]:
    trial = timed("empty(shape, dtype)", 500, empty=function, shape=shape, dtype=np.float32)
    return trial, size_name(4 * shape[0] * shape[1])


def empty(arena: ac.Arena, shape: tuple[int, int]) -> Row:
    (ours, size), (theirs, _) = _empty(arena.empty, shape), _empty(np.empty, shape)
    times = interleave({"ours": ours, "numpy": theirs}, _ROUNDS)
    return compare(f"`arena.empty` and drop, {size}", "`numpy.empty`", *times.values(), at_most(1))


def reset(address: str) -> Row:
    count, persistent = 10_000, 100_000

    def reclaim(arena: ac.Arena) -> float:
        blocks = [arena.alloc(256 << index % 5) for index in range(count)]
        start = time.perf_counter()
        arena.reset()
        return (time.perf_counter() - start) / len(blocks)

    with ac.connect(address) as crowded, ac.connect(address) as bare:
        kept = [crowded.alloc(256 << index % 5) for index in range(persistent)]
        crowded.mark_step_boundary()
        trials = {"crowded": partial(reclaim, crowded), "bare": partial(reclaim, bare)}
        times = interleave(trials, 101)
    work = f"`reset()` per block reclaimed, with {len(kept):,} persistent blocks"
    return compare(work, "with none", *times.values(), at_most(1.2))


def run() -> list[Row]:
    with ac.spawn("host") as arena:
        rows = beside_cupy(arena)
        arena.trim()
        rows += [empty(arena, shape) for shape in _SHAPES[:3]]
        return [*rows, reset(arena.address)]


if __name__ == "__main__":
    show(run())
