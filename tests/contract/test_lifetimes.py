"""Frees, resets, step boundaries and pins."""

import copy
import pickle

import numpy as np
import pytest

import arena_client as ac
from arena_client.memory.handles import handle_of
from tests.support.rig import KIB, MIB, overlap, span

USES = {
    "read": lambda x, live: x.read(),
    "write": lambda x, live: x.write(np.zeros(1, "float32")),
    "fill": lambda x, live: x.fill(0),
    "copy into": lambda x, live: x.copy_from(live),
    "copy of": lambda x, live: live.copy_from(x),
    "write of": lambda x, live: live.write(x),
    "view": lambda x, live: x.view(0, 1),
    "ptr": lambda x, live: x.ptr,
    "pin": lambda x, live: x.pin(),
    "unpin": lambda x, live: x.unpin(),
    "persist": lambda x, live: x.persist(),
    "record_stream": lambda x, live: x.record_stream(handle_of(live).owner.stream),
    "numpy": lambda x, live: x.numpy(),
    "cupy": lambda x, live: x.cupy(),
    "dlpack": lambda x, live: x.__dlpack__(),
    "operand": lambda x, live: ac.require_live(live, x),
}


def test_a_block_dies_when_it_is_freed_or_its_last_reference_goes(arena):
    freed, dropped = arena.alloc(KIB), arena.alloc(KIB)
    freed.free()
    assert (freed.alive, dropped.alive, arena.stats().live_bytes) == (False, True, KIB)
    del dropped
    stats = arena.stats()
    assert (stats.live_bytes, stats.peak_live_bytes, stats.stale_frees) == (0, 2 * KIB, 0)


def test_reset_reclaims_referenced_blocks_and_advances_the_step(arena):
    held = [arena.alloc(KIB) for _ in range(8)]
    arena.reset()
    assert not any(each.alive for each in held)
    stats = arena.stats()
    assert (stats.live_bytes, stats.step, stats.allocations) == (0, 1, 8)


def test_every_use_of_a_dead_storage_or_its_view_raises(arena):
    live = arena.from_array(np.ones(4, "float32"), persistent=True)
    whole = arena.empty(4)
    part = whole.view(0, 4)
    arena.reset()
    for dead in (whole, part):
        for use in USES.values():
            with pytest.raises(ac.UseAfterFreeError, match="the reset that ended step 0"):
                use(dead, live)
    assert live.read().tolist() == [1] * 4


def test_the_error_names_what_took_the_block_however_long_ago(arena):
    arena.reset()
    freed = arena.alloc(1)
    freed.free()
    with arena.step():
        stepped = arena.alloc(1)
        with arena.scope("attention"):
            scoped = arena.alloc(1)
    for _ in range(3):
        arena.alloc(1)
        arena.reset()
    closed = arena.alloc(1)
    arena.close()
    for dead, cause in (
        (freed, r"free\(\) in step 1"),
        (scoped, r"scope 'attention' \(depth 1\) in step 1"),
        (stepped, "the end of step 1"),
        (closed, r"close\(\)"),
    ):
        with pytest.raises(ac.UseAfterFreeError, match=cause):
            dead.read()


def test_dead_operands_are_all_named_before_sizes_are_compared(arena):
    with arena.scope("outer") as scope:
        a, b, kept = arena.empty(3), arena.empty(5), scope.keep(arena.empty(7))
    ac.require_live(kept)
    with pytest.raises(ac.UseAfterFreeError, match=r"(?s)operand 0 .*depth 0.*'bias'") as caught:
        ac.require_live(a, kept, bias=b)
    assert len(caught.value.findings) == 2
    with pytest.raises(ac.UseAfterFreeError):
        kept.copy_from(a)


def test_a_stale_free_leaves_the_next_owner_alone(poisoned):
    arena = poisoned
    stale = arena.empty(64)
    address = stale.ptr
    arena.reset()
    heir = arena.from_array(np.ones(64, "float32"))
    assert heir.ptr == address
    before = arena.stats()
    stale.free()
    stale.free()
    del stale
    after = arena.stats()
    assert (after.stale_frees, after.poison_fills) == (2, before.poison_fills)
    assert not overlap(span(arena.empty(64)), span(heir))
    assert heir.read().tolist() == [1] * 64


def test_a_double_free_does_not_issue_one_block_twice(arena):
    x = arena.alloc(KIB)
    x.free()
    x.free()
    one, other = arena.alloc(KIB), arena.alloc(KIB)
    assert not overlap(span(one), span(other))
    assert arena.stats().stale_frees == 1


def test_a_step_boundary_reclaims_nothing_and_protects_what_is_live(arena):
    weights = arena.from_array(np.arange(4.0))
    arena.mark_step_boundary()
    assert (arena.stats().step, arena.stats().live_blocks) == (0, 1)
    activation = arena.alloc(KIB)
    arena.reset()
    arena.reset()
    assert not activation.alive
    assert weights.read().tolist() == [0, 1, 2, 3]


def test_persistent_blocks_outlast_scopes_and_resets_but_not_free(arena):
    with arena.step(), arena.scope():
        born, made = arena.alloc(KIB, persistent=True), arena.alloc(KIB)
        made.persist()
    arena.reset()
    assert born.alive and made.alive
    born.free()
    del made
    stats = arena.stats()
    assert (stats.live_bytes, stats.stale_frees) == (0, 0)


def test_survivors_strand_no_space_beneath_them(open_arena, alignment):
    arena = open_arena(quota="2MiB")
    hole = arena.alloc(MIB - alignment)
    weights = arena.alloc(256)
    arena.mark_step_boundary()
    hole.free()
    under, pinned = arena.alloc(MIB), arena.alloc(256)
    pinned.pin()
    arena.reset()
    both = [arena.alloc(MIB - 2 * alignment) for _ in range(2)]
    assert [each.alive for each in (weights, pinned, under, *both)] == [1, 1, 0, 1, 1]


def test_pins_are_counted(arena):
    x = arena.from_array(np.ones(100, "float32"))
    x.pin()
    x.pin()
    assert arena.stats().pinned_bytes == 512
    x.unpin()
    arena.reset()
    assert x.read().tolist() == [1] * 100
    x.unpin()
    assert x.alive and arena.stats().pinned_bytes == 0
    arena.reset()
    assert not x.alive


def test_freeing_a_pinned_block_takes_effect_at_the_last_unpin(arena):
    x = arena.from_array(np.ones(4, "float32"))
    x.pin()
    x.view(1, 2).pin()
    arena.reset()
    x.free()
    x.unpin()
    assert x.read().tolist() == [1] * 4
    x.unpin()
    stats = arena.stats()
    assert (x.alive, stats.live_bytes, stats.stale_frees) == (False, 0, 0)


def test_a_pin_holds_a_block_that_nothing_refers_to(arena):
    x = arena.alloc(KIB)
    x.pin()
    taken = span(x)
    del x
    arena.reset()
    assert not overlap(span(arena.alloc(KIB)), taken)
    assert arena.stats().pinned_bytes == KIB


def test_a_storage_cannot_be_duplicated(arena):
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            duplicate(arena.alloc(1))


def test_a_closed_arena_refuses_work_and_keeps_its_figures(arena):
    x = arena.alloc(KIB)
    with arena.step():
        arena.close()
    arena.close()
    x.free()
    for call in (lambda: arena.alloc(1), arena.reset, arena.trim, arena.scope().__enter__):
        with pytest.raises(ac.ArenaError, match="closed"):
            call()
    stats = arena.stats()
    assert (stats.live_bytes, stats.reserved_bytes, stats.peak_live_bytes) == (0, 0, KIB)
