"""What a resume costs, beside leasing the same memory and copying the same bytes into it."""

import time

import numpy as np

import arena_client as ac
from arena_core.sizes import MIB
from benchmarks.harness import Row, at_most, compare, interleave, show, size_name


def resume(address: str, count: int, nbytes: int) -> Row:
    source = np.ones((count, nbytes), np.uint8)
    with ac.connect(address) as paused, ac.connect(address) as fresh:
        kept = [paused.from_array(row) for row in source]

        def ours() -> float:
            paused.pause()
            began = time.perf_counter()
            paused.resume()
            return time.perf_counter() - began

        def theirs() -> float:
            began = time.perf_counter()
            blocks = [fresh.from_array(row) for row in source]
            elapsed = time.perf_counter() - began
            del blocks
            fresh.trim()
            return elapsed

        times = interleave({"ours": ours, "theirs": theirs}, rounds=9)
        assert np.array_equal(kept[-1].read(), source[-1])
    work = f"resume of {count} blocks of {size_name(nbytes)}"
    return compare(work, "leasing and copying them", times["ours"], times["theirs"], at_most(1.25))


def run() -> list[Row]:
    with ac.spawn("host") as owner:
        return [resume(owner.address, 4, 64 * MIB), resume(owner.address, 64, 2 * MIB)]


if __name__ == "__main__":
    show(run())
