"""What a raw view reads once its block has been reclaimed."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.rig import KIB, POISON, bits, on_host, span, warnings


def filled(arena, value=1.5, **options):
    return arena.from_array(np.full(1000, value, "float32"), **options)


def test_a_view_cached_across_a_reset_reads_poison(poisoned, rig):
    cached = rig.view(filled(poisoned))
    assert cached.words() == {bits(1.5)}
    poisoned.reset()
    assert cached.words() == {0x7FF80000}


def test_with_poison_off_it_reads_its_old_value_and_nothing_is_filled(arena, rig):
    cached = rig.view(filled(arena))
    with arena.step():
        filled(arena).free()
    arena.reset()
    assert cached.words() == {bits(1.5)}
    assert (arena.poison, arena.stats().poison_fills) == (False, 0)


def test_every_kind_of_reclaim_poisons_the_whole_aligned_block(poisoned, rig):
    arena = poisoned
    for reclaim in ("free", "drop", "scope", "unpin"):
        with arena.scope():
            x = filled(arena)
            address = x.ptr
            padding = np.ones(96, "uint8")
            rig.device.write(address + x.nbytes, padding.ctypes.data, padding.nbytes)
            if reclaim == "free":
                x.free()
            elif reclaim == "drop":
                del x
                arena.stats()  # in rpc mode it travels with the next call
            elif reclaim == "unpin":
                x.pin()
                x.free()
                rig.finish()
                assert rig.peek(*span(x)) == {bits(1.5)}
                x.unpin()
            if reclaim != "scope":
                rig.finish()
                assert rig.peek(address, 4096) == {POISON}, reclaim
        rig.finish()
        assert rig.peek(address, 4096) == {POISON}, reclaim


def test_persistent_pinned_and_kept_blocks_are_untouched_between_dead_ones(poisoned, rig):
    arena, dead = poisoned, []
    weights = filled(arena, 1)
    arena.mark_step_boundary()
    dead.append(rig.view(filled(arena)))
    pinned = filled(arena, 2)
    pinned.pin()
    dead.append(rig.view(filled(arena)))
    persistent = filled(arena, 3, persistent=True)
    dead.append(rig.view(filled(arena)))
    arena.reset()
    with arena.step() as step:
        dead.append(rig.view(filled(arena)))
        kept = step.keep(filled(arena, 4))
    for value, survivor in enumerate((weights, pinned, persistent, kept), 1):
        assert rig.view(survivor).words() == {bits(value)}
    assert all(each.words() <= {POISON, bits(4)} for each in dead)
    assert sum(each.words() == {POISON} for each in dead) >= 3


def test_fresh_memory_holds_poison_and_allocation_never_fills(poisoned):
    poisoned.reserve("1MiB")
    fills = poisoned.stats().poison_fills
    blocks = [poisoned.empty(KIB, dtype) for dtype in ("float32", "float64", "int32", "float16")]
    assert poisoned.stats().poison_fills == fills
    single, double, integer, half = (each.read() for each in blocks)
    assert np.isnan(single).all() and np.isnan(double).all()
    assert set(integer.tolist()) == {2146959360}
    assert integer.tobytes()[:4] == b"\x00\x00\xf8\x7f"
    assert np.isnan(half).mean() == 0.5


def test_the_wide_pattern_is_nan_in_every_float_type(open_arena, rig):
    arena = open_arena(poison="wide")
    cached = rig.view(filled(arena))
    arena.reset()
    assert cached.words() == {0x7FFF7FFF}
    narrow = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    for dtype in ("float64", "float32", "float16", *narrow):
        assert np.isnan(arena.empty(64, dtype).read()).all(), dtype


def test_turning_poison_on_warns_once(open_arena, caplog):
    open_arena().reset()
    assert not warnings(caplog, "poison")
    arena = open_arena(poison=True)
    for _ in range(3):
        with arena.step():
            filled(arena)
    assert len(warnings(caplog, "poison")) == 1


@on_host
@pytest.mark.parametrize(
    ("variable", "value", "poison", "debug"),
    [
        ("ZTENSOR_ARENA_POISON", "1", True, False),
        ("ZTENSOR_ARENA_POISON", "0", False, False),
        ("TORCHLEAN_ARENA_DEBUG", "yes", True, True),
        ("TORCHLEAN_ARENA_DEBUG", "0", False, False),
    ],
)
def test_the_older_variables_work(open_arena, monkeypatch, variable, value, poison, debug):
    monkeypatch.setenv(variable, value)
    arena = open_arena()
    assert (arena.poison, arena.debug) == (poison, debug)
