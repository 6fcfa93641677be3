"""A GPU job that imports NumPy, PyTorch and CuPy itself, after `run` has started."""

import cupy
import numpy
import torch

from tests.frameworks.cuda.machine import controls, on_standin

assert not (on_standin() and controls().calls("cuInit"))
numpy.ones(10)
tensor = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
array = cupy.empty(2 << 20, "uint8")
del tensor
torch.cuda.reset_peak_memory_stats()
