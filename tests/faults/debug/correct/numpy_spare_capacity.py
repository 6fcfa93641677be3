"""Buffers have spare room that is never written. The spare room is copied but never used."""

import numpy as np


class GrowingArray:
    def __init__(self):
        self.data, self.size = np.empty(8), 0

    def append(self, value):
        if self.size == len(self.data):
            self.data = np.concatenate([self.data, np.empty_like(self.data)])
        self.data[self.size] = value
        self.size += 1


values = GrowingArray()
for number in range(300):
    values.append(number)
snapshot = values.data.copy()
assert snapshot[: values.size].sum() == sum(range(300))

# Only the upper triangle is written, and only the upper triangle is read.
points = np.random.default_rng(0).random((30, 3))
distances = np.empty((30, 30))
for row in range(30):
    distances[row, row:] = np.linalg.norm(points[row:] - points[row], axis=1)
assert distances[np.triu_indices(30)].max() < 3**0.5
assert np.triu(distances).min() == 0

# An empty array serves as a template for a shape and a type.
template = np.empty((64, 64), np.float32)
assert np.ones_like(template).sum() == template.size
