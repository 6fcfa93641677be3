"""The five neighbours are copied out of the ranking."""

import numpy as np

random = np.random.default_rng(0)
catalogue = random.standard_normal((20_000, 8), np.float32)


def nearest(query, count):
    distances = catalogue @ -query
    ranking = np.argsort(distances)
    return ranking[:count].copy()


neighbours = [nearest(query, 5) for query in random.standard_normal((500, 8), np.float32)]
print("distinct neighbours:", len(np.unique(neighbours)))
