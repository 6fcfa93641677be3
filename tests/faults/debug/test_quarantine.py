import numpy as np
import pytest

from arena_core.sizes import KIB, MIB
from tests.faults.debug.support import peek, raw_view
from tests.support.brokers import Broker

BLOCK = 64 * KIB


@pytest.fixture
def footprint(alignment):
    return BLOCK + 2 * alignment  # with its guards


def reused(arena, addresses):
    """Return the positions of those addresses that new blocks can be placed over."""
    arena.stats()  # an rpc arena's frees travel with its next call
    probes = [arena.alloc(BLOCK) for _ in range(12)]
    return [n for n, address in enumerate(addresses) if address in {each.ptr for each in probes}]


@pytest.mark.parametrize("debug", [True, False])
def test_a_cached_view_reads_poison_where_plain_poison_shows_the_new_owner(open_arena, debug):
    arena = open_arena(poison=True, debug=debug)
    with arena.step():
        cached = arena.zeros(64).ptr
    with arena.step():
        newer = arena.from_array(np.full(64, 7, np.float32))
        seen = peek(arena, cached, 64)
        assert np.isnan(seen).all() if debug else (seen == newer.read()).all()


def test_the_oldest_leave_first_and_the_budget_holds(open_arena, footprint):
    arena = open_arena(debug=True, quarantine=3 * footprint)
    blocks = [arena.alloc(BLOCK) for _ in range(5)]
    addresses = [each.ptr for each in blocks]
    for freed, position in enumerate((4, 0, 3, 1, 2), 1):
        arena.stream.synchronize()
        blocks[position].free()
        assert arena.stats().quarantined_bytes == min(freed, 3) * footprint
    assert reused(arena, addresses) == [0, 4]


@pytest.mark.parametrize("still_viewed", [True, False])
def test_a_block_with_a_live_view_leaves_last(open_arena, footprint, still_viewed):
    arena = open_arena(debug=True, quarantine=2 * footprint)
    blocks = [arena.alloc(BLOCK) for _ in range(5)]
    addresses = [each.ptr for each in blocks]
    views = [raw_view(arena, blocks[0])]
    for each in blocks:
        arena.stream.synchronize()
        each.free()
        if not still_viewed:
            views.clear()
    assert reused(arena, addresses) == ([1, 2, 3] if still_viewed else [0, 1, 2])


def test_a_block_over_the_budget_does_not_flush_the_others(open_arena, footprint):
    arena = open_arena(debug=True, quarantine=2 * footprint)
    for size in (BLOCK, 4 * BLOCK):
        arena.alloc(size)
        arena.reset()
    assert arena.stats().quarantined_bytes == footprint


def test_quarantine_is_given_up_before_the_quota_refuses(open_arena):
    arena = open_arena(debug=True, quota="16MiB", quarantine="16MiB")
    views = [raw_view(arena, arena.alloc(3 * MIB)) for _ in range(4)]
    arena.reset()
    assert arena.stats().quarantined_bytes > 12 * MIB
    blocks = [arena.alloc(3 * MIB) for _ in views]
    assert all(each.alive for each in blocks)
    del views
    arena.reset()
    assert arena.alloc(15 * MIB).alive


def test_quarantine_is_given_up_before_another_client_is_refused(mode):
    with (
        Broker("--capacity=32MiB") as broker,
        broker.connect(mode=mode, debug=True, quarantine="32MiB") as hoarder,
        broker.connect() as other,
    ):
        hoarder.alloc(24 * MIB)
        hoarder.reset()
        assert hoarder.stats().quarantined_bytes > 24 * MIB
        assert other.alloc(24 * MIB).alive


def test_quarantine_is_given_up_before_a_capture_runs_out_of_room(arena):
    arena.reserve(3 * MIB)
    arena.alloc(3 * MIB)
    arena.reset()
    with arena.capture() as graph:
        assert arena.alloc(3 * MIB).alive
    graph.release()
