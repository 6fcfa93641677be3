"""Small programs that call the stand-in runtime directly, to test it and the harness."""

import ctypes
import time


def _runtime():
    return ctypes.CDLL("libcudart.so.13")


def devices_and_memory():
    count, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
    assert _runtime().cudaGetDeviceCount(ctypes.byref(count)) == 0
    assert _runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    return count.value, free.value, total.value


def ignores_an_error():
    stream = ctypes.c_void_p()
    _runtime().cudaStreamCreate(ctypes.byref(stream))
    _runtime().cudaStreamDestroy(stream)
    _runtime().cudaStreamQuery(stream)


def overruns_an_array():
    import numpy as np

    array = np.zeros(1024, "uint8")
    ctypes.memset(array.ctypes.data + array.nbytes, 1, 4)


def hangs():
    time.sleep(600)
