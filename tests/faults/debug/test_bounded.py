"""Debug mode's own records do not grow with the length of a run."""

import ctypes
import gc
import sys

import pytest

import arena_client as ac
from tests.faults.debug.support import poke, raw_view


class Mallinfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def heap_bytes():
    """Return what this process holds of malloc's, and of Python's at 16 bytes an object."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    figures = mallinfo().figures
    return figures[4] + figures[7] + 16 * sys.getallocatedblocks()  # hblkhd and uordblks


def train(arena, steps):
    for number in steps:
        with arena.step(f"step {number}"):
            x = arena.alloc(256 + number * 7919 % 4000)
            arena.alloc(100)
        if number % 100 == 0:
            with pytest.raises(ac.UseAfterFreeError):
                raw_view(arena, x)


def test_memory_is_flat_over_100_000_steps(open_host):
    arena = open_host(quarantine="64KiB")
    train(arena, range(1000))
    before, reserved = heap_bytes(), arena.stats().reserved_bytes
    train(arena, range(1000, 101_000))
    assert heap_bytes() - before < 128 << 10
    assert arena.stats().reserved_bytes == reserved


def test_a_gpus_answers_do_not_pile_up_in_a_program_with_no_steps(shared_broker):
    with shared_broker("cuda-fd").connect(debug=True) as arena:
        x = arena.alloc(100)
        poke(arena, x.ptr + 100)
        del x
        with pytest.raises(ac.CorruptionError):
            for _ in range(10_000):
                arena.alloc(100)
        assert arena.stats().skipped_checks == 0
