"""The sum is written back into the persistent buffer."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    gradient = arena.zeros(8, persistent=True)
    for batch in np.ones((4, 8), np.float32):
        with arena.step():
            total = gradient.read() + batch
            gradient.write(total)
    print(gradient.read())
