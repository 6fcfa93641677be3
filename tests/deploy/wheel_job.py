"""An ordinary training script, for checking an installed wheel. ``--overrun`` plants a bug."""

import ctypes
import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(50):
    x = torch.randn(16, 8)
    if "--overrun" in sys.argv:
        ctypes.memset(x.data_ptr() + x.nbytes, 1, 4)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
