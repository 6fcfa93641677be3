"""The copy is held until the call has returned."""

import ctypes

import numpy as np

image = np.ones((32, 32), np.float32)
transposed = np.ascontiguousarray(image.T)
address = transposed.ctypes.data
weights = np.ones((32, 32), np.float32)
ctypes.memset(address, 0, 128)  # a C routine that clears the first row
print(weights.sum())
