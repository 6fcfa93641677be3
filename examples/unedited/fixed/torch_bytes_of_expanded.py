"""The serialiser makes the tensor contiguous first."""

import ctypes
import hashlib

import torch


def serialise(tensor):
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


positions = torch.arange(48)
batch = {"ids": torch.ones(4, 48, dtype=torch.long), "positions": positions.expand(4, -1)}
for name, tensor in batch.items():
    print(name, hashlib.sha256(serialise(tensor)).hexdigest()[:16])
