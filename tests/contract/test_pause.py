"""Pausing and resuming an arena, on each device."""

import asyncio

import numpy as np
import pytest

import arena_client as ac
from arena_client import aio
from tests.support.rig import KIB, MIB, POISON, bits, in_lease_mode, in_rpc_mode, on_host

pausable = pytest.mark.parametrize(("backend", "mode"), [("host", "lease"), ("cuda-fd", "lease")])
on_a_gpu = pytest.mark.parametrize(("backend", "mode"), [("cuda-fd", "lease")])
each_policy = pytest.mark.parametrize("policy", [{}, {"poison": True}, {"debug": True}], ids=str)


def seen(broker, arena):
    return next(each for each in broker.status().clients if each.name == arena.name)


def scattered(arena, sizes=(1, 100, 3 * KIB, 700 * KIB, 5, MIB, 17 * KIB)):
    """Return storages with dead blocks between them, each with the array that it holds."""
    arrays = [np.arange(size, dtype="float32") + size for size in sizes]
    pairs = [(arena.from_array(array), arena.empty(array.size)) for array in arrays]
    return [(kept, array) for (kept, _), array in zip(pairs, arrays, strict=True)]


def intact(contents):
    return all(np.array_equal(storage.read(), array) for storage, array in contents)


@pausable
@each_policy
def test_a_paused_arena_holds_nothing_and_comes_back_the_same(open_arena, broker, policy):
    arena = open_arena(name="sleeper", **policy)
    contents = scattered(arena)
    before = arena.stats()
    with arena.paused():
        assert (arena.stats().reserved_bytes, arena.stats().segments) == (0, 0)
        client = seen(broker, arena)
        assert client.held_bytes == 0
        assert 0.95 * before.live_bytes <= client.spilled_bytes <= 1.05 * before.live_bytes
        assert "paused" in repr(arena)
    client, after = seen(broker, arena), arena.stats()
    assert (client.held_bytes, client.spilled_bytes) == (before.reserved_bytes, 0)
    for name in ("reserved_bytes", "segments", "largest_free_bytes", "quarantined_bytes"):
        assert getattr(after, name) == getattr(before, name)
    assert intact(contents)
    assert intact(scattered(arena))
    if arena.debug:
        arena.check()


@pausable
def test_whatever_needs_memory_raises_while_paused(open_arena):
    arena = open_arena(debug=True)
    x = arena.zeros(4)
    attempts = [
        lambda: arena.alloc(1),
        lambda: arena.reserve(1),
        lambda: arena.explain(x),
        lambda: x.write(np.ones(4, "float32")),
        lambda: x.fill(1),
        x.read,
        x.__dlpack__,
        arena.check,
    ]
    with arena.paused():
        for attempt in attempts:
            with pytest.raises(ac.PausedError, match="resume"):
                attempt()
        with pytest.raises(ac.CaptureError, match="paused"), arena.capture():
            pass
        assert x.alive and arena.findings() == []
    assert not x.read().any()


@pausable
@each_policy
def test_frees_work_while_paused(open_arena, rig, policy, caplog):
    arena = open_arena(**policy)
    freed, kept = arena.zeros(KIB), arena.from_array(np.ones(9, "float32"))
    view = rig.view(freed)
    caplog.clear()
    with arena.step():
        scoped = arena.zeros(KIB)
        arena.pause()
    freed.free()
    assert not (freed.alive or scoped.alive) and arena.stats().live_blocks == 1
    assert arena.trim() == 0
    arena.resume()
    assert kept.read().all()
    assert not arena.poison or view.words() == {POISON}
    assert arena.findings() == [] and not caplog.records


@pausable
def test_debug_mode_still_finds_damage_from_before_and_after_a_pause(open_arena, rig):
    arena = open_arena(debug=True)
    x, stray = arena.zeros(KIB), np.ones(1, "float32")
    rig.finish()
    for pauses_first in (False, True):
        if pauses_first:
            with arena.paused():
                pass
        rig.device.write(x.ptr + x.nbytes, stray.ctypes.data, 4)
        if not pauses_first:
            with arena.paused():
                pass
        with pytest.raises(ac.CorruptionError):
            arena.check()
        x = arena.zeros(2 * KIB)
        rig.finish()


@pausable
def test_discarded_contents_are_not_copied(open_arena, broker):
    arena = open_arena(name="generator", poison=True)
    cache, weights = arena.zeros(MIB), arena.from_array(np.ones(KIB, "float32"))
    with arena.paused(discard=[cache, weights.view(512)]):
        assert seen(broker, arena).spilled_bytes == 512 * 4
    assert np.isnan(cache.read()).all() and np.isnan(weights.read()[512:]).all()
    assert (weights.read()[:512] == 1).all()


@on_host
@in_lease_mode
def test_bad_arguments_are_refused_before_anything_changes(arena):
    x, dead = arena.zeros((8, 8)), arena.zeros(8)
    dead.free()
    for discard, error, words in [
        (x, TypeError, "takes a list"),
        ([x, "x"], TypeError, "item 1"),
        ([x, np.ones(3)], ValueError, "item 1 of discard is not in this arena"),
        ([x.numpy()[:, 0]], ValueError, "not contiguous"),
        ([dead], ac.UseAfterFreeError, "discard"),
    ]:
        with pytest.raises(error, match=words):
            arena.pause(discard=discard)
    for timeout, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="timeout"), arena.paused(timeout=timeout):
            pass
    assert not x.read().any()


@on_host
@in_lease_mode
def test_pauses_nest_and_a_second_call_does_nothing(arena):
    x = arena.zeros(4)
    arena.resume()
    with arena.paused():
        arena.pause()
        with arena.paused():
            pass
        assert arena.stats().reserved_bytes == 0
    assert not x.read().any()


@on_host
@in_rpc_mode
def test_rpc_mode_is_refused_with_the_reason(arena):
    with pytest.raises(ac.ArenaError, match="lease mode"):
        arena.pause()


@pytest.mark.parametrize(("backend", "mode"), [("cuda-ipc", "lease")])
def test_ipc_handles_are_refused_with_the_reason(arena):
    with pytest.raises(ac.ArenaError, match="IPC handle"):
        arena.pause()


@pausable
def test_a_pause_waits_for_queued_work(arena, rig):
    x = arena.zeros(KIB)
    rig.slow_write(arena.new_stream(), x, 3)
    with arena.paused():
        pass
    assert (x.read() == 3).all()


@pausable
def test_a_pause_is_refused_during_a_capture(arena, rig):
    x = arena.zeros(4)
    with arena.capture(), rig.capturing(arena.stream), pytest.raises(ac.CaptureError):
        arena.pause()
    assert not x.read().any()


@on_a_gpu
@each_policy
def test_a_graph_replays_after_a_pause_and_its_freed_memory_is_kept(open_arena, rig, policy):
    arena = open_arena(**policy)
    arena.reserve(MIB)
    source, result = arena.zeros(KIB), arena.zeros(KIB)
    with arena.capture() as capture, rig.capturing(arena.stream) as graph:
        carried = arena.empty(KIB)  # each replay reads what the one before it left here
        where = carried.ptr, carried.nbytes
        rig.copy(arena.stream, result, carried)
        rig.copy(arena.stream, carried, source)
        carried.free()
    source.fill(7)
    graph.replay(arena.stream)
    with arena.paused():
        pass
    assert rig.peek(*where) == {bits(7)}
    graph.replay(arena.stream)
    assert (result.read() == 7).all()
    with arena.paused():
        capture.release()
    assert not arena.poison or rig.peek(*where) == {POISON}


@pausable
def test_reserved_room_and_gaps_outlast_a_pause(arena):
    arena.reserve(2 * MIB)
    low, middle, high = (arena.alloc(2 * MIB) for _ in range(3))
    address = middle.ptr
    low.free(), middle.free()
    assert arena._runtime.engine.trim(spare_reserved=True) == 2 * MIB
    with arena.paused():
        pass
    assert arena._runtime.engine.trim(spare_reserved=True) == 0
    assert arena.alloc(4 * MIB).ptr == address - 2 * MIB and high.alive


@on_host
def test_asyncio_pauses_and_resumes(broker):
    async def main():
        async with await aio.connect(broker.socket, timeout=60) as arena:
            x, y = await arena.from_array(np.ones(4)), await arena.zeros(4)
            async with arena.paused(discard=[y]):
                with pytest.raises(ac.PausedError):
                    await x.read()
            await arena.pause(discard=[y])
            assert (await arena.stats()).reserved_bytes == 0
            await arena.resume(timeout=30)
            return await x.read()

    assert asyncio.run(main()).all()
