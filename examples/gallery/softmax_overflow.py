"""A NaN that is no memory bug: the softmax overflows."""

import numpy as np

import arena_client as ac

with ac.connect() as arena, arena.use("numpy"), np.errstate(all="ignore"):
    logits = np.array([3, 200, 5], np.float32)
    odds = np.exp(logits)
    probabilities = odds / odds.sum()  # allocated
    if arena.debug and np.isnan(probabilities).any():
        raise SystemExit(arena.explain(probabilities))  # asked
    print(probabilities)
