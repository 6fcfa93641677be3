"""The unwritten elements of masked arrays are masked, so no result depends on them."""

import numpy as np

readings = np.ma.masked_all(6)
readings[:3] = 2
assert np.ma.median(np.sort(readings)) == readings.max() == 2

levels = np.ma.array(np.empty(6), mask=True)
levels[:3] = 2
assert np.ma.median(levels * 2) == 4
assert (levels.sum(), levels.std(), levels.dot(levels)) == (6, 0, 12)
