"""Gradients accumulate over micro-batches, and graphs over a window, before each step."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def micro_batch_loss():
    inputs = torch.randn(64, 8, device=device)
    return nn.functional.mse_loss(model(inputs), inputs[:, :1])


before = micro_batch_loss().item()

for number in range(1, 161):
    (micro_batch_loss() / 16).backward()
    if number % 16 == 0:
        optimizer.step()
        optimizer.zero_grad()

# Here the sum keeps 40 graphs on purpose, and one backward pass frees them all.
for _ in range(5):
    total = 0
    for _ in range(40):
        total = total + micro_batch_loss()
    (total / 40).backward()
    optimizer.step()
    optimizer.zero_grad()

assert micro_batch_loss().item() < before / 2
