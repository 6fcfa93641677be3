"""A GPU job that imports NumPy, PyTorch and CuPy itself, after `run` has started."""

import ctypes

import cupy
import numpy
import torch

NOT_INITIALIZED = 3

assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
numpy.ones(10)
tensor = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
array = cupy.empty(2 << 20, "uint8")
del tensor
torch.cuda.reset_peak_memory_stats()
