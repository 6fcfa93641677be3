"""A PyTorch script that knows nothing of arenas. It trains for as many steps as each line of its
input says, and prints their losses, so that whoever starts it can leave its imports untimed.
"""

import sys

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
print("ready", flush=True)

model = None
for line in sys.stdin:
    if model is None:
        torch.manual_seed(0)
        layers = [each for _ in range(6) for each in (nn.Linear(64, 64), nn.GELU())]
        model = nn.Sequential(*layers, nn.Dropout(0.1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(int(line)):
        loss = model(torch.randn(int(sys.argv[1]), 64, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    print(*losses, flush=True)
