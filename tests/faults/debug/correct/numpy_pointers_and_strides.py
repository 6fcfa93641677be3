"""Raw pointers and strided views reach the last byte of live arrays, and no further."""

import ctypes

import numpy as np
from numpy.lib.stride_tricks import as_strided

signal = np.arange(1001, dtype=np.float32)
windows = as_strided(signal, (len(signal) - 6, 7), signal.strides * 2)
assert windows.max() == 1000
windows[-1] += 1
assert signal[-1] == 1001

# `data_as` keeps the temporary alive, and so does a view.
pointer = (signal * 2).ctypes.data_as(ctypes.POINTER(ctypes.c_float))
tail = (signal * 3)[-1:]
assert (pointer[1000], tail[0]) == (2002, 3003)

for size in (1, 13, 4095, 4096, 4097):
    raw = np.empty(size, np.uint8)
    ctypes.memset(raw.ctypes.data, 7, size)
    assert ctypes.string_at(raw.ctypes.data, size) == bytes([7]) * size

# NumPy's `resize` fills the new part with zeros, and no view is left behind.
grown = np.ones(10)
grown.resize(1000, refcheck=False)
assert grown.sum() == 10
