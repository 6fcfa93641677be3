"""How much an arena holds beyond what is live, in addresses and in resident pages."""

import ctypes
import mmap

import pytest

from arena_core.sizes import MIB
from benchmarks import workloads
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine


def test_a_cache_that_grows_by_concatenation_reserves_little_more_than_it_holds():
    live = {}
    with LocalEngine() as engine:
        for name, nbytes in workloads.growing_cache():
            if nbytes > 0:
                live[name], _ = engine.take(nbytes, private=True)
            else:
                engine.heap.drop(live.pop(name), 0)
        counters = engine.heap.reports.counters()
    assert counters["peak_reserved_bytes"] <= 1.15 * counters["peak_live_bytes"]


def resident(address, nbytes):
    start, pages = address - address % mmap.PAGESIZE, (ctypes.c_ubyte * (nbytes // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), pages)
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def fill_and_free(engine, nbytes):
    block, address = engine.take(nbytes, private=True)
    ctypes.memset(address, 1, nbytes)
    engine.heap.drop(block, 0)
    return address


@pytest.mark.parametrize("policy", [PLAIN, POISONED, DEBUG], ids=["plain", "poison", "debug"])
def test_pages_go_back_to_the_system_once_a_peak_has_passed(policy):
    with LocalEngine(policy=policy) as engine:
        _, kept = engine.take(MIB, private=True)
        ctypes.memset(kept, 7, MIB)
        for _ in range(3):  # a loop that comes back to its peak keeps its pages
            address = fill_and_free(engine, 96 * MIB)
            engine.heap.ranges.release_idle_pages()
            assert resident(address, 96 * MIB) == 96 * MIB
        engine.heap.ranges.release_idle_pages()
        assert resident(address, 96 * MIB) <= 4 * MIB
        assert ctypes.string_at(kept, MIB) == b"\7" * MIB

        _, again = engine.take(96 * MIB, private=True)
        word = ctypes.c_uint32.from_address(again + 48 * MIB).value
        assert word == policy.word
        assert not engine.corruptions()
