"""`zero_grad` keeps the gradients in place, so the saved address stays valid."""

import ctypes

import torch
from torch import nn

torch.manual_seed(0)
FROZEN_ROWS = 8

layer = nn.Linear(32, 16)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
inputs, targets = torch.randn(64, 32), torch.randn(64, 16)
frozen = layer.weight[:FROZEN_ROWS].detach().clone()

address = None
for _ in range(5):
    optimizer.zero_grad(set_to_none=False)
    loss = nn.functional.mse_loss(layer(inputs), targets)
    loss.backward()
    if address is None:
        address = layer.weight.grad.data_ptr()
    ctypes.memset(address, 0, frozen.nbytes)
    optimizer.step()
print("the frozen rows are unchanged:", torch.equal(layer.weight[:FROZEN_ROWS], frozen))
