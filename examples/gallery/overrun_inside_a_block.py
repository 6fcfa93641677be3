"""Missed: parameters share one flat block, so there is no guard between them."""

import ctypes

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    flat = arena.from_array(np.ones(72, np.float32))
    bias, weights = flat.view(0, 8), flat.view(8, 64)
    ctypes.memset(bias.ptr, 0, 8 * 8)
    print(bias.read().sum(), weights.read().sum())
