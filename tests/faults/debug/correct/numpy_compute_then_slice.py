"""Arithmetic runs over a whole buffer, and only the rows that were written are used."""

import numpy as np

random = np.random.default_rng(0)
samples = random.standard_normal((50, 8))
weights = random.standard_normal((8, 4))

batch = np.empty((64, 8))
batch[: len(samples)] = samples
with np.errstate(all="ignore"):
    outputs = np.tanh(batch @ weights)
assert np.allclose(outputs[: len(samples)], np.tanh(samples @ weights))

counts = random.poisson(1.0, size=200)
seen = counts > 0
logs = np.log(counts, out=np.empty(200), where=seen)
with np.errstate(all="ignore"):
    terms = np.where(seen, counts * logs, 0.0)
assert np.isclose(terms.sum(), (counts[seen] * np.log(counts[seen])).sum())
