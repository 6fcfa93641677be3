"""The log holds plain numbers."""

import numpy as np

import arena_client as ac

random, losses = np.random.default_rng(0), []
with ac.connect() as arena, arena.use("numpy"):
    for _ in range(20):
        with arena.step():
            running = np.cumsum(random.random(4096))
            losses.append(float(running[-1]))
    print(np.mean(losses))
