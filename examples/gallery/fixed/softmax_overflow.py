"""The largest logit is subtracted first."""

import numpy as np

import arena_client as ac

with ac.connect() as arena, arena.use("numpy"), np.errstate(all="ignore"):
    logits = np.array([3, 200, 5], np.float32)
    odds = np.exp(logits - logits.max())
    probabilities = odds / odds.sum()
    if arena.debug and np.isnan(probabilities).any():
        raise SystemExit(arena.explain(probabilities))
    print(probabilities)
