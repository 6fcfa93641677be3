"""Training keeps a few scalars from every step, as numbers, tensors and arrays."""

import numpy as np
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Linear(8, 1, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
numbers, tensors, arrays = [], [], []
total = torch.zeros((), device=device)

for _ in range(500):
    inputs = torch.randn(32, 8, device=device)
    optimizer.zero_grad()
    loss = (model(inputs)[:, 0] - inputs.sum(dim=1)).square().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()
    numbers.append(loss.item())
    tensors.append(loss.detach())
    arrays.append(np.array([loss.item(), norm.item()]))
    total += loss.detach()

assert torch.isclose(torch.stack(tensors).sum(), total)
assert np.array_equal(np.stack(arrays)[:, 0], numbers)
