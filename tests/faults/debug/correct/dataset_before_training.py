"""A dataset is loaded into a list, one sample at a time, before training starts."""

import torch
from torch import nn
from torch.utils.data import DataLoader

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

dataset = []
for number in range(600):
    label = number % 2
    dataset.append((torch.randn(3, 48, 48) + label, label))

model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for _ in range(3):
    for images, labels in DataLoader(dataset, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
assert loss.item() < 0.3
