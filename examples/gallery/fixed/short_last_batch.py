"""The buffer is as long as the batch."""

import numpy as np

import arena_client as ac

samples = np.arange(40, dtype=np.float32).reshape(10, 4)
with ac.connect() as arena:
    for start in range(0, len(samples), 4):
        with arena.step():
            rows = samples[start : start + 4]
            batch = arena.empty(rows.shape)
            batch.write(rows)
            mean = batch.read().mean()
            if np.isnan(mean):
                raise SystemExit(arena.explain(batch))
            print(mean)
