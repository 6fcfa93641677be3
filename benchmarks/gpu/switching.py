"""What a switch of turns costs on a GPU, beside the copies that a swap cannot avoid."""

import statistics

import numpy as np

import arena_client as ac
from benchmarks.gpu import SCALES
from benchmarks.harness import Row, compare, interleave, size_name, timed


def run(scale_name: str = "full") -> list[Row]:
    scale = SCALES[scale_name]
    nbytes = scale.kernel_bytes
    with ac.spawn(0) as arena:
        kept = arena.from_array(np.ones(nbytes, np.uint8))

        def idle() -> None:
            arena.alloc(nbytes).free()
            arena.trim()

        def swap() -> None:
            arena.pause()
            arena.resume()

        ways = {"idle": idle, "swap": swap, "copy": lambda: kept.write(kept.read())}
        times = interleave({name: timed(way) for name, way in ways.items()}, min(scale.rounds, 5))
        assert kept.read().all()
    size, milliseconds = size_name(nbytes), 1e3 * statistics.median(times["idle"])
    return [
        Row(f"`idle` switch: returning {size} and leasing it again", "", milliseconds, unit="ms"),
        compare(f"`swap` switch of {size}", "copying it out and in", times["swap"], times["copy"]),
    ]
