"""Plain NumPy, for `run`: C code writes doubles into an array of floats."""

import ctypes

import numpy as np


def solve():
    result = np.zeros(64, np.float32)  # allocated
    answer = (ctypes.c_double * 64)(*range(64))
    ctypes.memmove(result.ctypes.data, answer, ctypes.sizeof(answer))
    return result.tolist()


print(solve())  # reclaimed
