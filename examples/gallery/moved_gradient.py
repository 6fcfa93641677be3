"""Accumulating out of place moves the gradient buffer into step memory."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    gradient = arena.zeros(8, persistent=True)
    for batch in np.ones((4, 8), np.float32):
        with arena.step():  # reclaimed
            total = gradient.read() + batch  # used
            gradient = arena.from_array(total)  # allocated
    print(gradient.read())
