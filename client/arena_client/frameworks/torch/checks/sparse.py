"""Finds the writes past a dense tensor that a sparse operand's indices cause.

PyTorch does not check a sparse tensor's indices by default, so ``dense += sparse`` writes wherever
they lead. A guard does not show that write, since adding to a NaN leaves its bits as they were.
"""

from __future__ import annotations

import torch


def stray_offset(target: object, operand: object) -> int | None:
    """Return the offset in bytes of a write outside ``target``'s storage, if there would be one."""
    if not (isinstance(target, torch.Tensor) and isinstance(operand, torch.Tensor)):
        return None
    on_host = target.is_cpu and operand.is_cpu  # a GPU's indices could not be read without a wait
    if not (on_host and operand.is_sparse and target.layout is torch.strided):
        return None
    if target.shape != operand.shape or not (operand._nnz() and operand.sparse_dim()):
        return None
    strides = torch.tensor(target.stride()[: operand.sparse_dim()], device="cpu")
    elements = (operand._indices() * strides[:, None]).sum(0) + target.storage_offset()
    offsets = elements * target.element_size()
    stray = offsets[(offsets < 0) | (offsets >= target.untyped_storage().nbytes())]
    return int(stray[stray.abs().argmin()]) if stray.numel() else None
