"""A GPU job that imports NumPy, PyTorch and CuPy itself, after `run` has started."""

import ctypes

import cupy
import numpy
import torch

count_calls = getattr(ctypes.CDLL(None), "standin_calls", None)  # absent on a real GPU
assert not (count_calls and count_calls(b"cuInit"))
numpy.ones(10)
tensor = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
array = cupy.empty(2 << 20, "uint8")
del tensor
torch.cuda.reset_peak_memory_stats()
