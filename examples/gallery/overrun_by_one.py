"""A kernel's loop runs to n inclusive."""

import ctypes

import arena_client as ac


def fill_positions(pointer, n):
    out = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))
    for i in range(n + 1):
        out[i] = i / n


with ac.connect() as arena, arena.step():  # reclaimed
    positions = arena.empty(100)  # allocated
    fill_positions(positions.ptr, 100)
    print(positions.read().sum())
