"""Missed: a stale view is read, but a comparison turns its NaN into False."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    with arena.step():
        thresholds = arena.from_array(np.full(8, 2.5)).numpy()
    with arena.step():
        scores = arena.from_array(np.arange(8.0)).numpy()
        print(np.count_nonzero(scores > thresholds))
