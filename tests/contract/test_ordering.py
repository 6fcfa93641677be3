"""Host access, reuse and poison all come after a block's streams."""

import contextlib

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, POISON, bits, on_cuda, on_host, overlap, span

ACCESSES = {
    "read": lambda x, other: x.read(),
    "read a view": lambda x, other: x.view(1, 2).read(),
    "write": lambda x, other: x.write(np.ones(1, "float32")),
    "empty write": lambda x, other: x.write(np.ones(0, "float32")),
    "fill": lambda x, other: x.fill(1),
    "copy": lambda x, other: x.copy_from(other),
}


def values(storage):
    return set(storage.read().tolist())


@pytest.fixture(params=["own", "allocated on", "recorded"])
def used_on_a_stream(request, arena):
    """Zeros, and a stream that the arena knows to be one of their block's."""
    stream = arena.stream if request.param == "own" else arena.new_stream()
    x = arena.zeros(KIB, stream=stream if request.param == "allocated on" else None)
    if request.param == "recorded":
        x.record_stream(stream)
    return x, stream


def test_read_returns_what_a_slow_write_wrote(used_on_a_stream, rig):
    x, stream = used_on_a_stream
    rig.slow_write(stream, x, 7.0)
    assert values(x) == {7}


def test_with_the_wait_removed_read_returns_the_old_bytes(arena, rig, monkeypatch):
    x = arena.from_array(np.zeros(KIB, "float32"))
    with rig.stalled(arena.stream), monkeypatch.context() as patch:
        rig.write(arena.stream, x, 7.0)
        patch.setattr(rig.device, "synchronize", lambda streams: None)
        assert values(x) == {0}
    assert values(x) == {7}


def test_writes_fills_and_copies_land_after_a_slow_write(used_on_a_stream, arena, rig):
    x, stream = used_on_a_stream
    ones, target = arena.from_array(np.ones(KIB, "float32")), arena.empty(KIB)
    for overwrite in (lambda: x.write(ones.read()), lambda: x.fill(1), lambda: x.copy_from(ones)):
        rig.slow_write(stream, x, 7.0)
        overwrite()
        rig.finish()
        assert rig.peek(*span(x)) == {bits(1)}
    rig.slow_write(stream, x, 8.0)
    target.copy_from(x)
    rig.write(stream, x, 9.0)
    stream.synchronize()
    assert values(target) == {8}


def test_a_read_does_not_wait_for_unrelated_work(arena, rig):
    x, side = arena.from_array(np.ones(4, "float32")), arena.new_stream()
    unrelated = arena.empty(4, stream=side)
    with rig.stalled(side):
        rig.write(side, unrelated, 2.0)
        assert values(x) == {1}


def test_a_block_that_was_ever_viewed_waits_for_every_stream(arena, rig):
    x, unknown = arena.from_array(np.zeros(KIB, "float32")), arena.new_stream()
    rig.view(x)
    rig.slow_write(unknown, x, 7.0)
    assert values(x) == {7}


@pytest.mark.parametrize("reclaim", ["free", "drop", "reset"])
def test_the_next_owner_is_not_overwritten_by_the_last(arena, rig, reclaim):
    side, other = arena.new_stream(), arena.new_stream()
    for home, user, heirs in ((None, side, None), (side, side, other), (side, arena.stream, side)):
        old = arena.empty(512 * KIB, stream=home)
        old.record_stream(user)
        rig.slow_write(user, old, 1.0)
        if reclaim != "drop":
            old.free() if reclaim == "free" else arena.reset()
        del old
        heir = arena.zeros(512 * KIB, stream=heirs)
        (heirs or arena.stream).synchronize()
        assert rig.view(heir).words() == {0}
        heir.free()


@pytest.mark.parametrize("reclaim", ["free", "scope"])
def test_poison_follows_a_slow_reader_and_a_slow_writer(poisoned, rig, reclaim):
    arena, side = poisoned, poisoned.new_stream()
    result = arena.empty(KIB, stream=side)
    with arena.scope():
        x = arena.empty(KIB)
        x.record_stream(side)
        stale = rig.view(x)
        rig.slow_write(side, x, 7.0)
        rig.copy(side, result, x)
        if reclaim == "free":
            x.free()
            arena.stream.synchronize()
    assert values(result) == {7}
    assert stale.words() == {POISON}


def test_a_free_does_not_wait_and_its_memory_is_not_reissued_early(arena, rig):
    side = arena.new_stream()
    x = arena.empty(KIB)
    x.record_stream(side)
    busy = span(x)
    with rig.stalled(side):
        x.free()
        x.free()
        assert not x.alive
        assert not overlap(span(arena.empty(KIB)), busy)
        stats = arena.stats()
        assert (stats.live_bytes, stats.live_blocks) == (0, 0)


def test_a_step_does_not_wait_for_the_streams_of_blocks_that_are_long_dead(arena, rig):
    side = arena.new_stream()
    with arena.step():
        dead = arena.empty(4, stream=side)
    with rig.stalled(side), arena.step():
        dead.free()
    assert arena.stats().stale_frees == 1


@on_cuda
def test_a_dlpack_consumers_stream_follows_the_block_and_becomes_one_of_its(poisoned, rig):
    consumer = poisoned.new_stream()
    x, result = poisoned.empty(KIB), poisoned.empty(KIB, stream=consumer)
    rig.slow_write(poisoned.stream, x, 7.0)
    x.__dlpack__(stream=consumer.handle)
    rig.copy(consumer, result, x)
    assert values(result) == {7}
    rig.slow_write(consumer, x, 8.0)
    stale = rig.view(x)
    poisoned.reset()
    poisoned.stream.synchronize()
    assert stale.words() == {POISON}


def test_every_hook_runs_before_every_access(open_arena):
    arena, neighbour, calls = open_arena(), open_arena(), []
    x, other = arena.zeros(4), arena.zeros(4)
    arena.register_host_access_sync(lambda: calls.append("own"))
    neighbour.register_host_access_sync(lambda: calls.append("neighbour's"))
    for name, access in ACCESSES.items():
        calls.clear()
        access(x, other)
        assert sorted(calls) == ["neighbour's", "own"], name


def test_a_hook_reveals_a_write_on_a_stream_that_the_arena_does_not_know(arena, rig):
    x, unknown = arena.from_array(np.zeros(KIB, "float32")), arena.new_stream()
    with rig.stalled(unknown):
        rig.write(unknown, x, 6.0)
        assert values(x) == {0}
    arena.register_host_access_sync(unknown.synchronize)
    rig.slow_write(unknown, x, 7.0)
    assert values(x) == {7}


@on_cuda
def test_hooks_belong_to_one_device(arena, shared_broker):
    calls = []
    with shared_broker("host").connect() as host:
        host.register_host_access_sync(lambda: calls.append("host"))
        arena.zeros(4).read()
        assert calls == []
        host.zeros(4).read()
        assert calls == ["host"]


def test_a_failed_hook_stops_the_rest_and_leaves_memory_untouched(arena, rig):
    x, other, later = arena.zeros(4), arena.from_array(np.ones(4, "float32")), []
    unregister = arena.register_host_access_sync(lambda: 1 / 0)
    arena.register_host_access_sync(lambda: later.append(1))
    out = np.full(4, 5, "float32")
    for access in (*ACCESSES.values(), lambda x, _: x.read(out)):
        with pytest.raises(ac.ArenaError, match="sync hook failed") as caught:
            access(x, other)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (later, out.tolist()) == ([], [5] * 4)
    unregister()
    assert values(x) == {0}


def test_unregistering_is_idempotent_and_close_does_it_too(open_arena):
    arena, neighbour, calls = open_arena(), open_arena(), []

    def hook():
        calls.append(1)

    unregister = arena.register_host_access_sync(hook)
    neighbour.register_host_access_sync(hook)
    unregister()
    unregister()
    arena.zeros(1).read()
    neighbour.close()
    arena.zeros(1).read()
    assert calls == [1]


def test_empty_reads_and_refused_ones_run_no_hook(arena):
    calls = []
    arena.register_host_access_sync(lambda: calls.append(1))
    arena.empty(0).read()
    with pytest.raises(ValueError, match="out has shape"):
        arena.empty(4).read(np.empty(3, "float32"))
    assert calls == []


def test_a_block_that_a_hook_reclaims_is_not_touched(arena):
    other = arena.zeros(4, persistent=True)
    arena.register_host_access_sync(arena.reset)
    for access in ACCESSES.values():
        with pytest.raises(ac.UseAfterFreeError, match="reset"):
            access(arena.empty(4), other)


@on_host
def test_a_failed_stream_fails_access_until_it_is_reported(arena, rig):
    x, other = arena.zeros(4), arena.zeros(4)
    arena.stream.launch(lambda: 1 / 0)
    try:
        for access in ACCESSES.values():
            with pytest.raises(ac.ArenaError, match="ZeroDivisionError"):
                access(x, other)
    finally:
        with contextlib.suppress(ac.ArenaError):
            arena.stream.synchronize()
    assert values(x) == {0}


@on_host
def test_host_streams_run_in_order_and_beside_each_other(arena, rig):
    side, order = arena.new_stream(), []
    with rig.stalled(arena.stream):
        for number in range(3):
            arena.stream.launch(order.append, number)
        side.launch(order.append, "side")
        side.synchronize()
    arena.stream.synchronize()
    assert order == ["side", 0, 1, 2]


@on_host
def test_work_on_a_stream_can_use_the_arena(arena):
    x = arena.zeros(4)

    def work():
        with arena.scope():
            x.write(arena.from_array(x.read() + 1))

    for _ in range(3):
        arena.stream.launch(work)
    assert values(x) == {3}
