"""Scopes and steps."""

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, bits, in_lease_mode

ITERATIONS = 10_000


def test_exit_reclaims_members_that_are_still_referenced(arena):
    outside = arena.alloc(KIB)
    with arena.scope():
        held = [arena.alloc(KIB) for _ in range(64)]
        assert arena.stats().live_blocks == 65
    assert outside.alive and not any(each.alive for each in held)
    stats = arena.stats()
    assert (stats.live_bytes, stats.step) == (KIB, 0)


def test_an_inner_exit_leaves_the_outer_scope_alone(arena):
    with arena.step():
        before = arena.alloc(1)
        with arena.step():
            inner = arena.alloc(1)
        after = arena.alloc(1)
        assert (before.alive, inner.alive, after.alive) == (True, False, True)
    assert not (before.alive or after.alive)
    assert arena.stats().step == 2


def test_a_kept_block_moves_out_one_scope_uncopied(arena):
    with arena.scope() as outer:
        with arena.scope() as inner:
            once, twice = inner.keep(arena.alloc(1), arena.from_array(np.arange(3)))
            address = twice.ptr
        assert once.alive
        assert outer.keep(twice) is twice
    assert not once.alive
    assert (twice.ptr, twice.read().tolist()) == (address, [0, 1, 2])
    with arena.scope():
        pass
    assert twice.alive
    arena.reset()
    assert not twice.alive


def test_an_outer_scope_can_keep_a_block_from_further_in(arena):
    with arena.step() as step, arena.scope():
        loss = step.keep(arena.alloc(4).view(0, 4))
    assert loss.alive


def test_keeping_what_the_scope_would_not_take_changes_nothing(arena):
    loose, persistent = arena.alloc(1), arena.alloc(1, persistent=True)
    with arena.scope():
        ancestors = arena.alloc(1)
        with arena.scope() as inner:
            duplicate = arena.alloc(1)
            inner.keep(loose, persistent, ancestors, duplicate, duplicate)
    assert [x.alive for x in (loose, persistent, ancestors, duplicate)] == [1, 1, 0, 0]
    arena.reset()
    assert (loose.alive, persistent.alive) == (False, True)


def test_keeping_a_dead_block_is_reported_and_keeps_none(arena):
    with arena.scope() as scope:
        live, dead = arena.alloc(1), arena.alloc(1)
        dead.free()
        with pytest.raises(ac.UseAfterFreeError, match=r"keep\(\).*free\(\)"):
            scope.keep(live, dead)
    assert not live.alive


def test_blocks_that_die_inside_a_scope_are_not_freed_twice(arena):
    with arena.scope() as scope:
        freed, kept_then_freed = arena.alloc(KIB), scope.keep(arena.alloc(KIB))
        freed.free()
        kept_then_freed.free()
        arena.alloc(KIB)
        heir = arena.alloc(KIB, persistent=True)
    stats = arena.stats()
    assert (heir.alive, stats.live_bytes, stats.stale_frees) == (True, KIB, 0)
    with pytest.raises(ac.UseAfterFreeError, match=r"reclaimed by free\(\)"):
        freed.read()


def test_a_pinned_block_moves_out_and_is_taken_once_unpinned(arena):
    with arena.scope():
        with arena.scope():
            x = arena.alloc(1)
            x.pin()
        x.unpin()
        assert x.alive
    assert not x.alive


def test_an_exception_closes_the_scope_keeps_nothing_and_propagates(arena):
    with pytest.raises(KeyError, match="mine"), arena.step() as step:
        kept, pinned = step.keep(arena.alloc(1)), arena.alloc(1)
        pinned.pin()
        raise KeyError("mine")
    assert (kept.alive, pinned.alive, arena.stats().step) == (False, True, 1)
    arena.reset()


def test_closing_a_step_again_does_nothing(arena):
    with arena.step() as step:
        inside = arena.alloc(1)
        step.close()
        after = arena.alloc(1)
        step.close()
    assert (inside.alive, after.alive, arena.stats().step) == (False, True, 1)


def test_reset_and_step_boundary_are_refused_inside_a_scope(arena):
    loose = arena.alloc(1)
    with arena.scope("mine"):
        for call in (arena.reset, arena.mark_step_boundary):
            with pytest.raises(ac.ScopeError, match="inside scope 'mine'"):
                call()
    assert loose.alive and arena.stats().step == 0
    arena.reset()
    assert not loose.alive


def test_a_scope_takes_nothing_from_another_arena(open_arena):
    one, other = open_arena(), open_arena()
    with one.scope():
        x = other.alloc(1)
        other.mark_step_boundary()
    assert x.alive


@pytest.mark.timeout(900)
def test_a_loop_that_keeps_every_intermediate_holds_memory_flat(arena, mode, backend, rig):
    # An rpc iteration is three round trips, so only one back end makes all of them.
    iterations = ITERATIONS if mode == "lease" or backend == "host" else ITERATIONS // 20
    history = []
    with arena.step() as step:
        result = step.keep(arena.from_array(np.full(KIB, 2.5, "float32")))
    for number in range(iterations):
        with arena.scope():
            history.append(arena.empty((256, 256 + number % 7 * 64), "float32"))
        if not number:
            first = arena.stats()
    last = arena.stats()
    assert last.peak_reserved_bytes == first.reserved_bytes < sum(x.nbytes for x in history) / 50
    assert (last.live_bytes, last.allocations) == (result.nbytes, 1 + iterations)
    assert rig.view(result).words() == {bits(2.5)}
    assert set(result.read().tolist()) == {2.5}


def test_the_same_loop_without_scopes_runs_out(open_arena):
    arena, history = open_arena(quota="4MiB"), []
    with pytest.raises(ac.OutOfMemoryError):
        for _ in range(ITERATIONS):
            history.append(arena.empty((256, 256), "float32"))
    assert len(history) == 16


@in_lease_mode
@pytest.mark.parametrize("poison", [False, True])
def test_a_steady_step_calls_no_broker_and_waits_for_nothing(
    open_arena, poison, rig, driver_controls, monkeypatch
):
    arena = open_arena(poison=poison)
    side = arena.new_stream()

    def step():
        with arena.step():
            held = [arena.zeros((64, n)) for n in (1, 100, 10, 3000)]
            with arena.scope():
                held += [arena.empty(n, "bfloat16", stream=side) for n in (5, 5000)]
                held[-1].record_stream(arena.stream)
            held[1].free()
        arena.alloc(KIB)
        arena.reset()

    for _ in range(20):
        step()
    before, waits = arena.stats(), []
    counted = driver_controls and driver_controls.synchronizations()
    monkeypatch.setattr(rig.device, "synchronize", lambda *arguments, **_: waits.append(arguments))
    for _ in range(20):
        step()
    monkeypatch.undo()
    after = arena.stats()
    assert (after.rpcs - before.rpcs, waits, after.step - before.step) == (0, [], 40)
    assert counted == (driver_controls and driver_controls.synchronizations())


def test_a_step_that_a_generator_holds_up_ends_when_the_generator_does(arena):
    def loader():
        with arena.scope("loader"):
            yield arena.alloc(1)

    batches = loader()
    with pytest.raises(ac.ScopeError, match="innermost first"), arena.step():
        own, batch = arena.alloc(1), next(batches)
    assert own.alive and batch.alive
    batches.close()
    assert not (own.alive or batch.alive)
    arena.reset()
    assert arena.stats().step == 2


@in_lease_mode
def test_an_exit_that_ctrl_c_interrupts_is_finished_later(arena, monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), arena.step():
        x = arena.alloc(1)
        monkeypatch.setattr(arena._runtime, "site", interrupt)
    assert x.alive
    arena.reset()
    assert not x.alive
