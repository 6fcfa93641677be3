"""The stride is the row's length."""

import ctypes

import arena_client as ac


def set_row_start(pointer, row, stride):
    ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))[row * stride] = 1


with ac.connect() as arena:
    mask, weights = arena.zeros((16, 64)), arena.zeros((64, 64))
    set_row_start(mask.ptr, 8, stride=64)
    print(mask.read().sum(), weights.read().sum())
