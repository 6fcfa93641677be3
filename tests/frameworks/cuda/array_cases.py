"""Ordinary CuPy programs. Each passes with CuPy's own pool, and must under `run`."""

import cupy
import numpy as np

from tests.frameworks.cuda.machine import on_standin


def _counting():
    return cupy.asarray(np.arange(6, dtype="float32"))


def _check(array, expected):
    """Kernels compute nothing on the stand-in, so there only the shape can be compared."""
    actual = array.get()
    assert actual.shape == np.shape(expected)
    assert on_standin() or actual.tolist() == expected


def round_trip_and_zeros():
    assert _counting().get().tolist() == [0, 1, 2, 3, 4, 5]
    assert cupy.zeros(3).get().tolist() == [0, 0, 0]


def kernels():
    x = _counting()
    _check(x * 2 + 1, [1, 3, 5, 7, 9, 11])  # NVRTC
    _check(x.sum(), 15)  # CUB
    _check(x.reshape(2, 3) @ x.reshape(3, 2), [[10, 13], [28, 40]])  # cuBLAS


def graph():
    x = _counting()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = cupy.empty_like(x)
        y.data.copy_from_async(x.data, x.nbytes)
        stream.end_capture().launch(stream)
        assert y.get().tolist() == [0, 1, 2, 3, 4, 5]


def out_of_memory():
    try:
        cupy.empty(1 << 40, "uint8")
    except cupy.cuda.memory.OutOfMemoryError:
        return round_trip_and_zeros()
    raise AssertionError("a terabyte was allocated")
