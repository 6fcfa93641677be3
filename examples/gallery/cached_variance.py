"""A layer caches its variance in step memory, and reads it again after a reset."""

import numpy as np

import arena_client as ac


class Normalise:
    variance = None

    def __call__(self, arena, x):
        if self.variance is None:
            self.variance = arena.from_array(x.var(axis=0)).numpy()  # allocated
        return x / np.sqrt(self.variance)


random, layer = np.random.default_rng(0), Normalise()
with ac.connect() as arena:
    for _ in range(3):
        batch = arena.from_array(random.uniform(1, 2, (4, 8)))
        x = batch.read()
        loss = arena.from_array(np.square(layer(arena, x) - 1)).read().mean()
        if np.isnan(loss):
            raise SystemExit(arena.explain(loss))  # asked
        print(loss)
        arena.reset()  # reclaimed
