"""The heap's short cuts lose no memory, and its mutex lets one thread in at a time."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arena_core import _native
from arena_core.sizes import GIB, MIB

BASE = 1 << 40
WORD = 0x7FF80000


def heap_over(begin, nbytes, *, private=False, poison=False):
    heap = _native.Heap.on_host(_native.HeapOptions(0, poison, False, 0, 0), WORD)
    heap.ranges.add((begin, begin + nbytes), 0, private, True)
    return heap


def alloc(heap, nbytes, private=False, scope=0):
    return heap.alloc(nbytes, 0, scope, 0, 0, private)


@pytest.fixture
def full_crowd():
    """A heap with no room left, and enough blocks for small frees to be merged late."""
    heap = heap_over(BASE, 20_000 * 256)
    return heap, [alloc(heap, 256) for _ in range(20_000)]


def test_a_free_in_a_crowd_is_found_before_the_heap_calls_itself_full(full_crowd):
    heap, blocks = full_crowd
    for block, _ in blocks[100:103]:
        heap.drop(block, 0)
    assert alloc(heap, 768)[1] == blocks[100][1]


def test_a_free_in_a_crowd_shows_in_the_counters(full_crowd):
    heap, blocks = full_crowd
    heap.drop(blocks[100][0], 0)
    assert heap.reports.counters()["largest_free_bytes"] == 256


def test_churn_in_a_crowd_never_overlaps_and_gives_everything_back():
    heap, rng = heap_over(BASE, GIB), random.Random(0)

    def another():
        nbytes = 256 * rng.randint(1, 40)
        return *alloc(heap, nbytes), nbytes

    live = [another() for _ in range(20_000)]
    for index in rng.choices(range(len(live)), k=40_000):
        heap.drop(live[index][0], 0)
        live[index] = another()
    starts, sizes = np.array(sorted(block[1:] for block in live)).T
    assert starts[0] >= BASE
    assert (starts[:-1] + sizes[:-1] <= starts[1:]).all()
    heap.scopes.reset(0, False)
    assert alloc(heap, GIB)[1] == BASE


@pytest.mark.parametrize("again", [256, 4096, MIB])
def test_the_last_private_free_serves_any_size(again):
    heap = heap_over(BASE, MIB, private=True)
    heap.drop(alloc(heap, 4096, private=True)[0], 0)
    assert alloc(heap, again, private=True)[1] == BASE
    assert heap.reports.counters()["largest_free_bytes"] == MIB - again


def test_the_last_private_free_is_not_shared_memory_and_can_be_trimmed():
    heap = heap_over(BASE, MIB, private=True)
    for block, _ in [alloc(heap, 4096, private=True) for _ in range(2)]:
        heap.drop(block, 0)
    assert alloc(heap, 4096) == (0, 0)
    assert heap.ranges.withdraw([(BASE, BASE + MIB)], True, MIB) == [(BASE, BASE + MIB)]


def test_threads_that_hold_the_heap_without_the_gil_take_turns():
    memory = np.zeros(5 * MIB, np.uint8)
    begin = -(-memory.ctypes.data // 256) * 256
    heap = heap_over(begin, 4 * MIB, poison=True)

    def work(_):
        for _ in range(300):
            scope = heap.scopes.enter(0, "", False, False)
            blocks = [alloc(heap, 4096, scope=scope)[0] for _ in range(100)]
            assert heap.scopes.exit(scope, False, 0, True) == blocks
            for block in blocks:
                heap.drop(block, 0)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    counters = heap.reports.counters()
    assert (counters["allocations"], counters["live_blocks"]) == (120_000, 0)
    assert counters["largest_free_bytes"] == 4 * MIB
