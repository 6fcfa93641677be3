"""A C routine clears a gradient at an address that `zero_grad` has since freed."""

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
    optimizer.zero_grad()  # freed
    loss = nn.functional.mse_loss(layer(inputs), targets)
    loss.backward()  # allocated
    if address is None:
        address = layer.weight.grad.data_ptr()
    ctypes.memset(address, 0, frozen.nbytes)  # used
    optimizer.step()
print("the frozen rows are unchanged:", torch.equal(layer.weight[:FROZEN_ROWS], frozen))
