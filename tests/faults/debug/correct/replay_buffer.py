"""Two bounded replay buffers fill up during training: a deque, and a preallocated ring."""

import random
from collections import deque

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random.seed(0)
CAPACITY = 250

frames = deque(maxlen=CAPACITY)
rewards = torch.empty(CAPACITY, device=device)
model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(400):
    frames.append((step % CAPACITY, torch.rand(4, 48, 48, device=device)))
    rewards[step % CAPACITY] = frames[-1][1].mean()
    slots, batch = zip(*random.choices(frames, k=4), strict=True)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(torch.stack(batch))[:, 0], rewards[list(slots)])
    loss.backward()
    optimizer.step()
assert len(frames) == CAPACITY
assert loss.item() < 0.01
