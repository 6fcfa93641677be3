"""Padding is skipped."""

import ctypes

import numpy as np

import arena_client as ac


def mark_seen(pointer, labels):
    seen = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))
    for label in labels:
        if label >= 0:
            seen[label] = 1


with ac.connect() as arena:
    weights = arena.from_array(np.full(64, 0.5, np.float32))
    seen = arena.zeros(10)
    mark_seen(seen.ptr, [3, 7, -1, -1])
    print(weights.read().sum(), seen.read().sum())
    seen.free()
