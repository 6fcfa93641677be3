"""The windows stop at the end of the signal."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def count_rises(signal, width):
    count = len(signal) - width + 1
    windows = as_strided(signal, (count, width), signal.strides * 2, writeable=False)
    rising = windows[:, -1] > windows[:, 0]
    return np.count_nonzero(rising)


prices = np.random.default_rng(0).lognormal(size=1000)
print("windows that end higher than they start:", count_rises(prices, 12))
