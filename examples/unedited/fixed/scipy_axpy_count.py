"""BLAS `axpy` gets the count of samples in one channel."""

import ctypes

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_blas


def load_blas(name, arguments):
    """Return one of SciPy's BLAS routines, which take every argument by address."""
    capsule = cython_blas.__pyx_capi__[name]
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    address = get_pointer(capsule, LowLevelCallable(capsule).signature.encode())
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def mix_into_left(stereo, mono, gain):
    count = ctypes.byref(ctypes.c_int(len(stereo)))
    alpha = ctypes.byref(ctypes.c_double(gain))
    one, two = ctypes.byref(ctypes.c_int(1)), ctypes.byref(ctypes.c_int(2))
    daxpy(count, alpha, mono.ctypes.data, one, stereo.ctypes.data, two)


daxpy = load_blas("daxpy", arguments=6)
voice = np.sin(np.arange(4000) * 0.1)
block = np.zeros((24, 2))
mix_into_left(block, voice, gain=0.5)
print("peak of each channel:", block.max(axis=0).round(3))
