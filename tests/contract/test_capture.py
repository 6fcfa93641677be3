"""Graph captures. On CUDA each is a real one, which a forbidden call would break."""

import contextlib

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import (
    KIB,
    MIB,
    POISON,
    bits,
    in_lease_mode,
    in_rpc_mode,
    on_cuda,
    overlap,
    span,
    warnings,
)


@contextlib.contextmanager
def captured(arena, rig, stream=None):
    with arena.capture() as capture, rig.capturing(stream or arena.stream) as graph:
        yield capture, graph


@pytest.mark.parametrize("outermost", ["arena", "graph"])
def test_a_capture_gives_zero_fills_and_exactly_one_warning(poisoned, rig, caplog, outermost):
    arena = poisoned
    for number in (1, 2):
        earlier = arena.empty(KIB)
        fills = arena.stats().poison_fills
        contexts = [arena.capture(), rig.capturing(arena.stream)]
        with contextlib.ExitStack() as stack:
            for each in contexts if outermost == "arena" else reversed(contexts):
                stack.enter_context(each)
            for _ in range(3):
                with arena.step():
                    held = [arena.zeros(KIB), arena.empty(KIB)]
                    held[0].free()
            earlier.free()
            arena.reset()
            stats = arena.stats()
            assert (stats.capturing, stats.poison_fills) == (True, fills)
        arena.reset()
        stats = arena.stats()
        assert (stats.capturing, stats.skipped_fills) == (False, 7 * number)
        assert len(warnings(caplog, "capture")) == number


def test_a_capture_that_skips_no_fill_gives_no_warning(open_arena, rig, caplog):
    for poison in (False, True):
        arena = open_arena(poison=poison)
        arena.reserve(MIB)
        with captured(arena, rig):
            x = arena.empty(KIB)
            if not poison:
                x.free()
    assert not warnings(caplog, "capture")


def test_the_broker_sees_a_capture(open_arena, broker):
    def seen():
        return [each.stats.capturing for each in broker.status().clients if each.name == "graph"]

    with open_arena(name="graph").capture():
        assert seen() == [True]
    assert seen() == [False]


def test_host_access_is_refused_and_nothing_is_unmapped(arena, rig):
    x, calls = arena.zeros(4), []
    arena.reserve(4 * MIB)
    arena.register_host_access_sync(lambda: calls.append(1))
    reserved = arena.stats().reserved_bytes
    with captured(arena, rig):
        for refused in (
            x.read,
            lambda: x.write([1]),
            lambda: arena.from_array(np.ones(4)),
            arena.capture().__enter__,
        ):
            with pytest.raises(ac.CaptureError):
                refused()
        assert arena.alloc(4 * MIB).alive
        assert arena.trim() == 0
    assert (arena.stats().reserved_bytes, calls) == (reserved, [])
    assert x.read().tolist() == [0] * 4


def test_an_arena_grows_during_a_capture_and_fills_nothing(poisoned, rig):
    arena = poisoned
    with captured(arena, rig) as (capture, _):
        arena.reserve(4 * MIB)
        held = span(arena.alloc(8 * MIB))
        with pytest.raises(ac.OutOfMemoryError):
            arena.alloc(arena.quota + 1)
    assert (arena.stats().poison_fills, arena.trim()) == (0, 0)
    capture.release()
    rig.finish()
    assert rig.peek(*held) == {POISON}
    assert arena.trim() >= 8 * MIB


def test_a_captures_memory_is_its_own_until_release(poisoned, rig):
    arena = poisoned
    arena.reserve(2 * MIB)
    with captured(arena, rig) as (capture, _):
        scratch, output = arena.empty(256 * KIB), arena.empty(KIB)
        held = span(scratch)
        scratch.free()
        again = arena.empty(256 * KIB)
        assert span(again) == held
        again.free()
        with pytest.raises(ac.CaptureError):
            capture.release()
    arena.reset()
    assert output.alive
    outside = [arena.empty(64 * KIB) for _ in range(8)]
    assert not any(overlap(span(each), held) for each in outside)
    rig.slow_write(arena.stream, output, 1.0)
    capture.release()
    capture.release()
    arena.reset()
    rig.finish()
    assert not output.alive
    assert rig.peek(*held) == {POISON}
    assert arena.stats().reserved_bytes == arena.trim()


def test_a_block_from_before_is_poisoned_once_the_capture_ends(poisoned, rig):
    x = poisoned.from_array(np.ones(KIB, "float32"))
    stale = rig.view(x)
    with captured(poisoned, rig):
        x.free()
    assert stale.words() == {POISON}


def test_poison_after_a_capture_follows_work_on_a_stream_outside_it(poisoned, rig):
    side = poisoned.new_stream()
    x = poisoned.empty(KIB, stream=side)
    stale = rig.view(x)
    with captured(poisoned, rig):
        rig.slow_write(side, x, 1.0)
        x.free()
    poisoned.reset()
    assert stale.words() == {POISON}


def test_an_exception_ends_the_capture(arena, rig):
    x = arena.zeros(1)
    with pytest.raises(KeyError), captured(arena, rig):
        raise KeyError
    assert x.read().tolist() == [0]


def test_debug_mode_verifies_only_what_was_filled(open_arena, rig):
    arena = open_arena(debug=True)
    arena.reserve(MIB)
    with captured(arena, rig) as (capture, graph), arena.step():
        arena.zeros(KIB).free()
        arena.zeros(KIB)
    if graph:
        graph.replay(arena.stream)
    arena.check()
    capture.release()
    arena.check()
    assert arena.findings() == []


@on_cuda
@pytest.mark.parametrize("own_stream", [True, False])
def test_a_graph_replays_among_later_steps(poisoned, rig, own_stream):
    arena = poisoned
    stream = arena.stream if own_stream else arena.new_stream()
    source = arena.zeros(KIB, persistent=True, stream=stream)
    with captured(arena, rig, stream) as (_, graph), arena.scope() as scope:
        scratch, output = arena.empty(KIB, stream=stream), arena.zeros(KIB, stream=stream)
        scratch.copy_from(source)
        output.view(0, 8).copy_from(scratch.view(8, 8))
        scope.keep(output)
    for value in (1, 2):
        source.fill(value)
        bystander = arena.from_array(np.full(4 * KIB, 9, "float32"))
        graph.replay(stream)
        assert output.read().tolist() == [value] * 8 + [0] * (KIB - 8)
        assert set(bystander.read().tolist()) == {9}
        arena.reset()


@on_cuda
def test_a_graph_does_not_race_poison_from_before_its_capture(poisoned, rig):
    arena = poisoned
    side, replayer = arena.new_stream(), arena.new_stream()
    old = arena.empty(512 * KIB, stream=side)
    rig.slow_write(side, old, 1.0)
    old.free()
    with captured(arena, rig) as (_, graph):
        output = arena.zeros(512 * KIB)
    graph.replay(replayer)
    assert rig.view(output).words() == {0}


@on_cuda
def test_branches_of_a_graph_share_memory_only_in_order(arena, rig, monkeypatch):
    arena.reserve(MIB)
    branch, edges, call = arena.new_stream(), [], type(rig.device.driver).__call__

    def spy(driver, name, *arguments):
        if name == "cuStreamWaitEvent":
            edges.append(arguments[0])
        return call(driver, name, *arguments)

    with captured(arena, rig):
        rig.follow(branch, arena.stream)
        with arena.scope():
            first = span(arena.zeros(KIB))
        with monkeypatch.context() as patch:
            patch.setattr(type(rig.device.driver), "__call__", spy)
            second = span(arena.zeros(KIB, stream=branch))
        rig.follow(arena.stream, branch)
    assert not overlap(first, second) or edges == [branch.handle]


@on_cuda
def test_reading_a_viewed_block_does_not_break_a_capture_on_another_stream(arena, rig):
    side = arena.new_stream()
    viewed, other = arena.zeros(4), arena.zeros(4, stream=side)
    rig.view(viewed)
    with rig.capturing(side), pytest.raises(ac.CaptureError):
        viewed.read()
    assert other.read().tolist() == viewed.read().tolist()


@on_cuda
def test_close_is_refused_while_a_stream_captures(arena, rig):
    with rig.capturing(arena.stream), pytest.raises(ac.CaptureError, match="closed"):
        arena.close()
    assert arena.alloc(1).alive


@on_cuda
@in_lease_mode
def test_a_capture_that_was_not_declared_is_detected(poisoned, rig, caplog):
    arena, stream = poisoned, poisoned.new_stream()
    arena.reserve(MIB)
    fills = arena.stats().poison_fills
    with rig.capturing(stream) as graph:
        for _ in range(2):
            with arena.step():
                scratch = arena.empty(KIB, stream=stream)
                scratch.fill(5)
                held = span(scratch)
                with pytest.raises(ac.CaptureError):
                    scratch.read()
        assert (arena.stats().poison_fills, arena.trim()) == (fills, 0)
    assert not arena.stats().capturing
    with arena.step():
        assert not overlap(span(arena.empty(KIB, stream=stream)), held)
    graph.replay(stream)
    assert (arena.trim(), rig.peek(*held)) == (0, {bits(5)})
    assert len(warnings(caplog, "capture")) == 1


@on_cuda
@in_rpc_mode
def test_the_broker_cannot_detect_a_capture_so_it_must_be_declared(arena, rig):
    arena.reserve(MIB)
    with rig.capturing(arena.stream), pytest.raises(ac.CaptureError, match="must be declared"):
        arena.empty(KIB)
    assert arena.stats().allocations == 0
