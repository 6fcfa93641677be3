"""A cache of map tiles grows until it is full, and then evicts as much as it adds."""

import functools

import numpy as np


@functools.lru_cache(maxsize=256)
def tile(number):
    return np.full((128, 128), number, np.float32)


requests = np.random.default_rng(0).integers(2000, size=1200).tolist()
assert sum(int(tile(number)[0, 0]) for number in requests) == sum(requests)
assert tile.cache_info().currsize == 256
