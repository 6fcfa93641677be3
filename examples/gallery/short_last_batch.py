"""The last batch fills only part of its buffer, and the mean is over all of it."""

import numpy as np

import arena_client as ac

samples = np.arange(40, dtype=np.float32).reshape(10, 4)
with ac.connect() as arena:
    for start in range(0, len(samples), 4):
        with arena.step():
            rows = samples[start : start + 4]
            batch = arena.empty((4, 4))  # allocated
            batch.write(rows)
            mean = batch.read().mean()
            if np.isnan(mean):
                raise SystemExit(arena.explain(batch))  # asked
            print(mean)
