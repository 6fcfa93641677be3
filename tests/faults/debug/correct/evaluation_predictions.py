"""After each epoch, the predictions for a finite evaluation set are collected and scored."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
CLASSES = 256

codes = torch.randn(CLASSES, 16, device=device)
test_labels = torch.randint(CLASSES, (6400,), device=device)
model = nn.Linear(16, CLASSES, device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)


@torch.no_grad()
def evaluate():
    predictions = []
    for labels in test_labels.split(64):
        predictions.append(model(codes[labels]).softmax(dim=1).cpu())
    return (torch.cat(predictions).argmax(dim=1) == test_labels.cpu()).float().mean().item()


for _ in range(3):
    for labels in torch.randint(CLASSES, (30, 64), device=device):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(codes[labels]), labels).backward()
        optimizer.step()
    accuracy = evaluate()
assert accuracy > 0.8
