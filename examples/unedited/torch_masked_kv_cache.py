"""Attention gives unwritten cache rows a weight of zero, but zero times NaN is still NaN."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
LENGTH, WIDTH = 24, 32

project = nn.Linear(WIDTH, 3 * WIDTH, device=device)
keys = torch.zeros(LENGTH, WIDTH, device=device)
values = torch.empty(LENGTH, WIDTH, device=device)  # allocated
slots = torch.arange(LENGTH, device=device)

state = torch.randn(WIDTH, device=device)
with torch.no_grad():
    for position in range(16):
        query, keys[position], values[position] = project(state).chunk(3)
        scores = (keys @ query / WIDTH**0.5).masked_fill(slots > position, -torch.inf)
        context = scores.softmax(dim=0) @ values  # used
        state = torch.tanh(state + context)
print(f"norm: {state.norm().item():.4f}")
