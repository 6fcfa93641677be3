"""Missed: a wrong stride jumps over the guard and lands in another live block."""

import ctypes

import arena_client as ac


def set_row_start(pointer, row, stride):
    ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))[row * stride] = 1


with ac.connect() as arena:
    mask, weights = arena.zeros((16, 64)), arena.zeros((64, 64))
    set_row_start(mask.ptr, 8, stride=64 * 4)
    print(mask.read().sum(), weights.read().sum())
