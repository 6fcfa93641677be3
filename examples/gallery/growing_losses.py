"""Each logged loss is a view, which keeps its whole batch of errors alive."""

import numpy as np

import arena_client as ac

random, losses = np.random.default_rng(0), []
with ac.connect() as arena, arena.use("numpy"):
    for _ in range(20):
        with arena.step():
            running = np.cumsum(random.random(4096))  # allocated
            losses.append(running[-1:])
    print(np.mean(losses))
