"""What a case or a test may ask about where it runs. This imports no framework."""

import ctypes
import os

from tests.standin import Controls


def on_standin():
    """Whether this process runs under ``scripts/with-standin``, where kernels compute nothing."""
    process = ctypes.CDLL(None)
    return hasattr(process, "standin_calls") and hasattr(process, "cudaLaunchKernel")


def controls():
    """The stand-in's controls, or None on a real GPU."""
    return Controls() if on_standin() else None


def current_mode():
    """How the harness runs this case: stock, plain, poison or debug."""
    return os.environ["CASE_MODE"]


def count_gpus():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
