"""`as_strided` makes one window for every sample, so the last windows read past the signal."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def count_rises(signal, width):
    count = len(signal)
    windows = as_strided(signal, (count, width), signal.strides * 2, writeable=False)
    rising = windows[:, -1] > windows[:, 0]  # used
    return np.count_nonzero(rising)


prices = np.random.default_rng(0).lognormal(size=1000)  # allocated
print("windows that end higher than they start:", count_rises(prices, 12))
