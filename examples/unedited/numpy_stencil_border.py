"""A heat solver writes only the interior of an `empty_like` grid, then reads its border."""

import numpy as np


def relax(grid):
    vertical = grid[:-2, 1:-1] + grid[2:, 1:-1]  # used
    horizontal = grid[1:-1, :-2] + grid[1:-1, 2:]
    result = np.empty_like(grid)  # allocated
    result[1:-1, 1:-1] = (vertical + horizontal) / 4
    return result


plate = np.zeros((48, 48))
plate[0] = 100.0
for _ in range(200):
    plate = relax(plate)
print(f"temperature near the hot edge: {plate[4, 24]:.3f}")
