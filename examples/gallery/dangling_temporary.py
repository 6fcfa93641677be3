"""Plain NumPy, for `run`: C code gets the address of a copy that is already freed."""

import ctypes

import numpy as np

image = np.ones((32, 32), np.float32)
address = np.ascontiguousarray(image.T).ctypes.data  # allocated, reclaimed
weights = np.ones((32, 32), np.float32)
ctypes.memset(address, 0, 128)  # a C routine that clears the first row
print(weights.sum())
