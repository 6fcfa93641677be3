"""The thresholds are persistent."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    with arena.step():
        thresholds = arena.from_array(np.full(8, 2.5), persistent=True).numpy()
    with arena.step():
        scores = arena.from_array(np.arange(8.0)).numpy()
        print(np.count_nonzero(scores > thresholds))
