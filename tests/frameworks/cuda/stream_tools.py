"""Streams for cases, made with the driver. This imports no framework."""

import contextlib
import ctypes

from tests.frameworks.cuda.machine import controls

_driver = ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def foreign_stream(non_blocking=True):
    """Give the handle of a stream that another library makes, and destroys afterwards."""
    handle = ctypes.c_void_p()
    assert not _driver.cuStreamCreate(ctypes.byref(handle), int(non_blocking))
    yield handle.value
    assert not _driver.cuStreamDestroy_v2(handle)


@contextlib.contextmanager
def slow_gpu():
    """On the stand-in, run work only when something waits for it."""
    standin = controls()
    with standin.hold() if standin else contextlib.nullcontext():
        yield
