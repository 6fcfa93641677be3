"""The native heap alone. With poison off it never touches memory, so these ranges are made up."""

import itertools
import random
import threading

import pytest

from arena_core import _native
from arena_core.errors import CaptureError, ScopeError, UseAfterFreeError
from arena_core.sizes import GIB, KIB, MIB

BASE = 1 << 40
BY_FRAMEWORK = _native.FRAMEWORK | _native.BY_ADDRESS


def new_heap(*spans, seed=0, merge=True):
    heap = _native.Heap.on_host(_native.HeapOptions(0, False, False, 0, seed), 0)
    for begin, end in spans:
        heap.ranges.add((BASE + begin, BASE + end), 0, False, merge)
    return heap


def take(heap, size, scope=0, flags=0):
    return heap.alloc(size, 0, scope, 0, flags, False)


def test_a_full_heap_says_so_and_changes_nothing():
    heap = new_heap((0, MIB))
    assert take(heap, MIB)[1] == BASE
    before = heap.reports.counters()
    assert take(heap, 1) == (0, 0)
    assert heap.reports.counters() == before


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
@pytest.mark.parametrize("merge", [True, False])
def test_ranges_that_touch_merge_only_if_asked_to(order, merge):
    heap = new_heap(*((n * MIB, (n + 1) * MIB) for n in order), merge=merge)
    assert heap.reports.counters()["largest_free_bytes"] == (3 * MIB if merge else MIB)
    assert bool(take(heap, 3 * MIB)[0]) == merge


def test_the_smallest_hole_that_fits_is_used_before_the_tail():
    heap = new_heap((0, 64 * MIB))
    holes = {}
    for size in (8 * MIB, MIB, 2 * MIB):
        holes[size] = take(heap, size)
        take(heap, 128 * KIB)
    for block, _ in holes.values():
        heap.drop(block, 0)
    for size, hole in ((MIB + 1, 2 * MIB), (MIB, MIB), (3 * MIB, 8 * MIB)):
        assert take(heap, size)[1] == holes[hole][1]


def test_a_range_withdrawn_from_the_middle_is_not_issued_and_can_come_back():
    heap = new_heap((0, MIB), (MIB, 2 * MIB), (2 * MIB, 3 * MIB))
    middle = (BASE + MIB, BASE + 2 * MIB)
    assert heap.ranges.withdraw([middle], False, GIB) == [middle]
    assert not take(heap, MIB + 1)[0]
    heap.ranges.add(middle, 0, False, True)
    assert take(heap, 3 * MIB)[1] == BASE
    assert heap.ranges.withdraw([middle], False, GIB) == []


def test_private_and_shared_memory_stay_apart():
    heap = new_heap((0, MIB))
    assert not heap.alloc(1, 0, 0, 0, 0, True)[0]
    heap.ranges.add((BASE + MIB, BASE + 2 * MIB), 0, True, True)
    assert not take(heap, 2 * MIB)[0]
    assert heap.alloc(MIB, 0, 0, 0, 0, True)[1] == BASE + MIB


@pytest.mark.parametrize("most_live", [100, 40_000])
def test_long_churn_ends_with_the_whole_range_free(most_live):
    heap, chance, live = new_heap((0, 1024 * GIB)), random.Random(0), []
    for _ in range(60_000):
        if len(live) == most_live:
            at = chance.randrange(most_live)
            live[at], live[-1] = live[-1], live[at]
            heap.drop(live.pop()[1], 0)
        size = 1 + chance.getrandbits(chance.randrange(1, 24))
        block, address = take(heap, size)
        live.append((address, block, size))
    live.sort()
    assert all(one[0] + one[2] <= other[0] for one, other in itertools.pairwise(live))
    for _, block, _ in live:
        heap.drop(block, 0)
    assert take(heap, 1024 * GIB)[1] == BASE


@pytest.mark.parametrize("seed", [0, (1 << 32) - 2])
def test_an_old_id_never_matches_its_slots_next_tenant(seed):
    heap, old = new_heap((0, MIB), seed=seed), []
    for _ in range(5):
        old.append(take(heap, 1)[0])
        heap.drop(old[-1], 0)
    tenant, _ = take(heap, 1)
    for block in old:
        heap.free(block, 0)
        heap.drop(block, 0)
        with pytest.raises(UseAfterFreeError):
            heap.pin(block)
    assert heap.alive(tenant) and heap.reports.counters()["stale_frees"] == 5
    assert all(map(heap.ever_issued, old))


def test_another_heaps_ids_mean_nothing():
    heap, other = new_heap((0, MIB), seed=1), new_heap((0, MIB), seed=1000)
    ours, theirs = take(heap, 1)[0], take(other, 1)[0]
    heap.scopes.enter(0, "", False, False)
    for block in (theirs, 0, (1 << 64) - 1):
        heap.free(block, 0)
        assert not (heap.alive(block) or heap.ever_issued(block) or heap.info(block))
    assert heap.alive(ours)
    with pytest.raises(ScopeError):
        heap.scopes.exit(other.scopes.enter(0, "", False, False), False, 0, False)
    with pytest.raises(CaptureError):
        heap.captures.release(1)


def test_a_frameworks_block_survives_a_step_and_is_counted():
    heap = new_heap((0, MIB))
    step = heap.scopes.enter(0, "", True, False)
    block, address = take(heap, KIB, step, BY_FRAMEWORK)
    assert heap.scopes.exit(step, False, 0, True) == heap.scopes.reset(0, True) == []
    assert heap.reports.counters()["survivor_bytes"] == KIB
    assert heap.drop_address(address, 0)
    assert not (
        heap.alive(block) or heap.reports.counters()["survivors"] or heap.drop_address(address, 0)
    )


def test_a_reclaimed_frameworks_block_keeps_its_start_until_its_late_free():
    heap = new_heap((0, MIB))
    step = heap.scopes.enter(0, "", True, True)
    block, address = take(heap, MIB, step, BY_FRAMEWORK)
    assert heap.scopes.exit(step, False, 0, True) == [block]
    heir, heirs_address = take(heap, MIB - 256)
    assert heirs_address == address + 256 and not take(heap, 1)[0]
    assert heap.drop_address(address, 0) and heap.alive(heir)
    assert take(heap, 1)[1] == address


def test_close_leaves_mapped_only_what_views_and_frameworks_hold():
    heap = new_heap((0, MIB))
    viewed, tensor, _ = take(heap, KIB), take(heap, KIB, 0, BY_FRAMEWORK), take(heap, KIB)
    heap.add_view(viewed[0], 0)
    assert sorted(heap.close(0)) == [(at, at + KIB) for _, at in (viewed, tensor)]
    assert (heap.alive(viewed[0]), heap.alive(tensor[0]), take(heap, 1)[0]) == (False, True, 0)
    heap.drop_view(viewed[0])
    heap.drop_address(tensor[1], 0)
    assert heap.holders() == 0


def test_threads_reclaim_together_without_the_gil():
    heap = new_heap((0, GIB))

    def work():
        for _ in range(200):
            scope = heap.scopes.enter(0, "", True, False)
            blocks = [take(heap, KIB * n, scope)[0] for n in range(1, 30)]
            heap.scopes.exit(scope, False, 0, False)
            for block in blocks:
                heap.drop(block, 0)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    counters = heap.reports.counters()
    assert (counters["step"], counters["allocations"]) == (800, 800 * 29)
    assert take(heap, GIB)[1] == BASE
