"""A serialiser reads `nbytes` from an expanded tensor, whose storage holds only one row."""

import ctypes
import hashlib

import torch


def serialise(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)  # used


positions = torch.arange(48)  # allocated
batch = {"ids": torch.ones(4, 48, dtype=torch.long), "positions": positions.expand(4, -1)}
for name, tensor in batch.items():
    print(name, hashlib.sha256(serialise(tensor)).hexdigest()[:16])
