"""The loop stops before n."""

import ctypes

import arena_client as ac


def fill_positions(pointer, n):
    out = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))
    for i in range(n):
        out[i] = i / n


with ac.connect() as arena, arena.step():
    positions = arena.empty(100)
    fill_positions(positions.ptr, 100)
    print(positions.read().sum())
