"""The array has the type that the routine writes."""

import ctypes

import numpy as np


def solve():
    result = np.zeros(64, np.float64)
    answer = (ctypes.c_double * 64)(*range(64))
    ctypes.memmove(result.ctypes.data, answer, ctypes.sizeof(answer))
    return result.tolist()


print(solve())
