"""Threads, finalizers and forks."""

import contextvars
import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, MIB, in_lease_mode, overlap, span


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_a_thread_is_not_in_its_creators_scope(arena):
    def work():
        arena.mark_step_boundary()
        return arena.alloc(1)

    with arena.scope():
        plain = in_a_thread(work)
        context = contextvars.copy_context()
        with_context = in_a_thread(lambda: context.run(work))
    assert plain.alive and with_context.alive


def test_scopes_of_two_threads_close_in_any_order_and_a_reset_spares_them(arena):
    with ThreadPoolExecutor(1) as other:
        first, second = arena.scope(), arena.scope()
        other.submit(first.__enter__).result()
        theirs = other.submit(arena.alloc, 1).result()
        arena.reset()
        assert theirs.alive
        with second:
            ours = arena.alloc(1)
            other.submit(first.close).result()
            assert (theirs.alive, ours.alive) == (False, True)
    assert not ours.alive


def test_threads_that_grow_and_trim_together_never_share_a_byte(poisoned, mode, restless_threads):
    arena, rounds = poisoned, 25 if mode == "lease" else 6

    def work(number):
        random, stream = np.random.default_rng(number), arena.new_stream()
        for _ in range(rounds):
            with arena.step():
                sizes = random.integers(1, 200 * KIB, 3).tolist()
                held = [arena.empty(size, "int32", stream=stream) for size in sizes]
                for each in held:
                    each.fill(number)
                held.pop().free()
                assert all((each.read() == number).all() for each in held)
            if number % 2:
                arena.trim()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    stats = arena.stats()
    assert (stats.live_bytes, stats.step, stats.allocations) == (0, 4 * rounds, 12 * rounds)
    assert arena.trim() == stats.reserved_bytes


def test_closing_under_other_threads_gives_them_errors_and_no_fault(arena, restless_threads):
    running = threading.Barrier(4)

    def work():
        with pytest.raises(ac.ArenaError, match=r"closed|close\(\)"):
            for number in itertools.count():
                with arena.scope():
                    arena.zeros(MIB // 4).read()
                arena.trim()
                if not number:
                    running.wait(60)

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        running.wait(60)
        arena.close()
        for each in workers:
            each.result()


def test_the_collector_may_free_storage_in_the_middle_of_any_call(poisoned, rig, mode):
    arena, errors = poisoned, []

    class Tensor:
        def __init__(self):
            self.cycle = self
            self.dropped = rig.view(arena.alloc(KIB, persistent=True))
            self.freed = arena.alloc(KIB, persistent=True)

        def __del__(self):
            self.freed.free()

    supply = [Tensor() for _ in range(60)]
    calls = itertools.count()

    def let_one_go(frame, event, _):
        if "arena_c" in frame.f_code.co_filename and supply and not next(calls) % 11:
            tensor = supply.pop()
            del tensor.cycle

    hook, sys.unraisablehook = sys.unraisablehook, errors.append
    sys.setprofile(let_one_go)
    try:
        while supply:
            with arena.step():
                assert arena.from_array(np.arange(3)).read().tolist() == [0, 1, 2]
            arena.trim()
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    stats = arena.stats()
    assert (errors, stats.live_bytes, stats.stale_frees) == ([], 0, 0)


@pytest.mark.parametrize("during", ["growth", "trim"])
def test_a_finalizer_may_allocate_while_the_arena_grows_or_shrinks(
    arena, rig, backend, mode, during, monkeypatch
):
    calls = ("open_ipc", "close_ipc") if backend == "cuda-ipc" else ("map", "unmap")
    name = calls[during == "trim"]
    blocks, refusals, original = [arena.alloc(2 * MIB)], [], getattr(rig.device, name)

    def with_a_finalizer_first(*arguments, **options):
        monkeypatch.undo()
        try:
            blocks.append(arena.alloc(2 * MIB))
        except ac.ArenaError as error:
            refusals.append(str(error))
        return original(*arguments, **options)

    if during == "trim":
        arena.alloc(2 * MIB).free()
    monkeypatch.setattr(rig.device, name, with_a_finalizer_first)
    if during == "trim":
        arena.trim()
    blocks.append(arena.alloc(2 * MIB))
    assert ["in rpc mode" in each for each in refusals] == [True] * (mode == "rpc")
    assert len(blocks) + len(refusals) == 3
    assert not any(overlap(*pair) for pair in itertools.combinations(map(span, blocks), 2))
    for number, each in enumerate(blocks):
        each.fill(number)
    for number, each in enumerate(blocks):
        assert rig.view(each).words() == {0x01010101 * number}


@in_lease_mode
def test_a_storage_dropped_on_a_new_thread_is_poisoned(poisoned, rig):
    held = [poisoned.from_array(np.ones(64, "float32"))]
    where = span(held[0])
    in_a_thread(held.clear)
    rig.finish()
    assert rig.peek(*where) == {0x7FF80000}


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_in_a_forked_child_an_arena_is_inert(poisoned):
    arena = poisoned
    with arena.step() as step:
        x, other = arena.from_array(np.ones(64, "float32")), arena.alloc(KIB)
        if not (child := os.fork()):
            status = 1
            try:
                for use in (x.read, lambda: arena.alloc(1), arena.reset, arena.stats):
                    with pytest.raises(ac.ArenaError, match="parent process"):
                        use()
                x.free()
                del other
                gc.collect(0)
                step.close()
                arena.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert set(x.read().tolist()) == {1}
        assert arena.stats().live_blocks == 2


def test_a_block_reclaimed_before_zeros_clears_it_names_the_cause(arena, monkeypatch):
    fill = arena._runtime.access.fill

    def close_first(*arguments, **options):
        arena.close()
        fill(*arguments, **options)

    monkeypatch.setattr(arena._runtime.access, "fill", close_first)
    with pytest.raises(ac.UseAfterFreeError, match=r"zeros\(\) of .* the arena's close\(\)"):
        arena.zeros(4)
