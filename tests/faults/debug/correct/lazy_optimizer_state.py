"""Layers are unfrozen one after another, so Adam's state appears over many steps."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

blocks = [nn.Sequential(nn.LazyLinear(128), nn.LayerNorm(128)) for _ in range(12)]
model = nn.Sequential(*blocks).to(device)
inputs, targets = torch.randn(8, 32, device=device), torch.randn(8, 128, device=device)
before = nn.functional.mse_loss(model(inputs), targets).item()

model.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, amsgrad=True)
for step in range(48):
    if step % 4 == 0:
        blocks.pop().requires_grad_(True)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()

assert len(optimizer.state) == len(list(model.parameters()))
assert loss.item() < before
