"""CuPy on two GPUs in one process."""

import cupy
import numpy
import pytest


def _on(gpu, value, size):
    with cupy.cuda.Device(gpu):
        return cupy.asarray(numpy.full(size, value, "u1"))


def copies():
    for size in (1 << 10, 8 << 20):  # the second needs new segments
        for source, target in ((0, 1), (1, 0)):
            here, there = _on(source, 3, size), _on(target, 0, size)
            with cupy.cuda.Device(target):
                there.data.copy_from_device(here.data, size)
                assert (there.get() == 3).all()
                here.data.memset(5, size)  # as a kernel on the other GPU would write
                cupy.cuda.Device().synchronize()
            assert (here.get() == 5).all()


def no_peer_access():
    here = _on(0, 3, 1024)
    with pytest.raises(Exception, match="no peer access"):
        _on(1, 0, 1024)
    assert (here.get() == 3).all()
