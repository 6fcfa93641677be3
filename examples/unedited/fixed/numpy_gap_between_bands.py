"""The three masks cover every age."""

import numpy as np

FARES = np.array([1.5, 3.0, 2.0])

ages = np.random.default_rng(0).integers(5, 90, size=2000)
band = np.empty(len(ages), np.intp)
band[ages < 18] = 0
band[(ages >= 18) & (ages < 65)] = 1
band[ages >= 65] = 2

paid = FARES[band]
print(f"takings: {paid.sum():.2f}")
