"""Growth, quotas and trimming, and the raw views that outlive their memory's owner."""

import contextlib
import gc

import numpy as np
import pytest

import arena_client as ac
from tests.support.brokers import eventually
from tests.support.rig import KIB, MIB, bits


def charged(broker, name):
    return sum(each.held_bytes for each in broker.status().clients if each.name == name)


def test_an_arena_starts_empty_and_the_broker_sees_it_grow(open_arena, broker):
    arena = open_arena(name="grower")
    assert arena.stats().reserved_bytes == 0
    with arena.step() as step:
        step.keep(x := arena.alloc(5 * MIB))
    (seen,) = (each for each in broker.status().clients if each.name == "grower")
    assert x.nbytes <= seen.held_bytes == arena.stats().reserved_bytes <= 6 * MIB
    assert (seen.stats.step, seen.stats.live_bytes) == (1, 5 * MIB)
    arena.close()
    assert charged(broker, "grower") == 0


def test_a_hole_is_split_and_reused_and_neighbours_merge(arena):
    a, b, c, top = (arena.alloc(256 * KIB) for _ in range(4))
    start = a.ptr
    b.free()
    halves = [arena.alloc(128 * KIB), arena.alloc(128 * KIB)]
    assert sorted(each.ptr - start for each in halves) == [256 * KIB, 384 * KIB]
    for each in (a, c, *halves):
        each.free()
    assert arena.alloc(768 * KIB).ptr == start < top.ptr


def test_the_quota_can_be_filled_exactly_and_never_passed(open_arena):
    arena = open_arena(quota="4MiB")
    full = [arena.alloc(2 * MIB), arena.alloc(2 * MIB, persistent=True)]
    with pytest.raises(ac.OutOfMemoryError, match=r"256 B.*persistent blocks 2 MiB") as caught:
        arena.alloc(256)
    error = caught.value
    assert isinstance(error, MemoryError)
    assert (error.requested, error.used, error.limit) == (256, 4 * MIB, 4 * MIB)
    assert (error.over_quota, error.largest_free, len(error.holders)) == (True, 0, 2)
    assert arena.stats().reserved_bytes == 4 * MIB
    full.clear()
    assert arena.alloc(4 * MIB).alive


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_garbage_is_collected_before_a_request_is_refused(open_arena, no_collector):
    arena = open_arena(quota="2MiB")
    cycle = [arena.alloc(2 * MIB)]
    cycle.append(cycle)
    del cycle
    assert arena.alloc(2 * MIB).alive


def test_a_caught_refusal_keeps_none_of_the_failed_steps_storage(open_arena, no_collector):
    arena = open_arena(quota="2MiB")

    def forward():
        activation = arena.alloc(MIB)
        return activation, arena.alloc(2 * MIB)

    with contextlib.suppress(ac.OutOfMemoryError):
        forward()
    assert arena.stats().live_bytes == 0


def test_a_busy_block_is_awaited_before_a_request_is_refused(open_arena, rig):
    arena = open_arena(quota="2MiB")
    side = arena.new_stream()
    old = arena.empty(MIB // 2, stream=side)
    rig.slow_write(side, old, 1.0)
    old.free()
    assert rig.view(arena.zeros(MIB // 2)).words() == {0}


def test_reserve_makes_room_and_trim_gives_it_back(open_arena, broker):
    arena = open_arena(name="reserver")
    arena.reserve("8MiB")
    assert arena.stats().reserved_bytes == 8 * MIB
    x = arena.alloc(8 * MIB)
    assert arena.trim() == 0
    x.free()
    assert arena.trim() == 8 * MIB
    assert arena.stats().reserved_bytes == charged(broker, "reserver") == 0
    assert arena.zeros(4).read().tolist() == [0] * 4


def test_trim_never_unmaps_under_queued_work(arena, backend, rig):
    side = arena.new_stream()
    x = arena.empty(KIB, stream=side)
    rig.slow_write(side, x, 1.0)
    x.free()
    trimmed = arena.trim()
    rig.finish()
    # A host block is not idle until its streams are. On CUDA, trim waits for them.
    assert trimmed + (arena.trim() if backend == "host" else 0) == 2 * MIB


def test_a_raw_view_keeps_its_storage_but_an_address_does_not(arena, rig):
    view = rig.view(arena.from_array(np.full(64, 3, "float32")))
    assert arena.alloc(KIB).ptr
    assert (view.words(), arena.stats().live_bytes) == ({bits(3)}, 256)
    del view
    assert arena.stats().live_bytes == 0


def test_a_raw_view_keeps_its_segment_through_trim(open_arena, broker, rig):
    arena = open_arena(name="trimmer")
    view = rig.view(arena.from_array(np.full(MIB // 2, 3, "float32")))
    unviewed = arena.alloc(2 * MIB)
    arena.reset()
    assert arena.trim() == unviewed.nbytes
    assert (view.words(), charged(broker, "trimmer")) == ({bits(3)}, 2 * MIB)
    del view
    assert arena.trim() == 2 * MIB


def test_a_raw_view_keeps_its_segment_mapped_and_charged_through_close(open_arena, broker, rig):
    arena = open_arena(name="closer")
    view = rig.view(arena.from_array(np.full(MIB // 2, 3, "float32")))
    unviewed = arena.alloc(2 * MIB)
    arena.close()
    assert (view.words(), charged(broker, "closer")) == ({bits(3)}, 2 * MIB)
    assert not unviewed.alive
    del view
    eventually(lambda: charged(broker, "closer") == 0)


def test_close_waits_for_queued_work(arena, rig, open_arena):
    witness, side = open_arena().zeros(64), arena.new_stream()
    x = arena.empty(64, stream=side)
    rig.slow_write(side, x, 4.0)
    rig.copy(side, witness, x)
    arena.close()
    assert rig.peek(witness.ptr, witness.nbytes) == {bits(4)}


@pytest.mark.parametrize("closed", [False, True])
def test_a_forgotten_arena_keeps_its_streams_until_it_has_left(
    broker, mode, closed, rig, driver_controls
):
    arena = broker.connect(name="forgotten", mode=mode)
    x = arena.empty(64, stream=arena.new_stream())
    view, listener = rig.view(x), arena._runtime.listener.thread
    if closed:
        arena.close()
    with (
        arena._runtime.resources.lock
    ):  # so that the listener acts only once all of these have gone
        del arena, x, view
        gc.collect()
    listener.join(60)
    assert charged(broker, "forgotten") == 0
