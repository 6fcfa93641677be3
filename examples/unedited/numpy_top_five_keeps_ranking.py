"""Each query keeps five neighbours as a slice, which holds the whole ranking alive."""

import numpy as np

random = np.random.default_rng(0)
catalogue = random.standard_normal((20_000, 8), np.float32)


def nearest(query, count):
    distances = catalogue @ -query
    ranking = np.argsort(distances)  # allocated
    return ranking[:count]  # kept


neighbours = [nearest(query, 5) for query in random.standard_normal((500, 8), np.float32)]
print("distinct neighbours:", len(np.unique(neighbours)))
