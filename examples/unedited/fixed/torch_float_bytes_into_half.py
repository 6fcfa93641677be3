"""The loader copies into a float32 tensor and converts it afterwards."""

import ctypes
import struct

import torch

DTYPE = torch.bfloat16


def load_vector(stored, length):
    vector = torch.empty(length, dtype=torch.float32)
    ctypes.memmove(vector.data_ptr(), stored, len(stored))
    return vector.to(DTYPE)


stored = struct.pack("40f", *(1 + index / 64 for index in range(40)))
scale = load_vector(stored, 40)
print(f"mean scale: {scale.float().mean().item():.3f}")
