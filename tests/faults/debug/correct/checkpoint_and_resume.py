"""Training recomputes its activations, saves itself, and resumes in a `to_empty` model."""

import copy
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
inputs, targets = torch.randn(32, 16, device=device), torch.randn(32, 4, device=device)


def build():
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 4))


def train(model, optimizer):
    for _ in range(10):
        optimizer.zero_grad()
        outputs = checkpoint(model, inputs, use_reentrant=False)
        nn.functional.mse_loss(outputs, targets).backward()
        optimizer.step()


model = build().to(device)
optimizer = torch.optim.Adam(model.parameters())

# The history is saved whole, although only its first entries have been written.
history = torch.empty(100, device=device)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "checkpoint.pt")
    for epoch in range(4):
        train(model, optimizer)
        history[epoch] = model[0].weight.detach().norm()
        latest = copy.deepcopy(model.state_dict())
        torch.save({"model": latest, "optimizer": optimizer.state_dict(), "history": history}, path)
    saved = torch.load(path)

with torch.device("meta"):
    resumed = build()
resumed.to_empty(device=device).load_state_dict(saved["model"])
resumed_optimizer = torch.optim.Adam(resumed.parameters())
resumed_optimizer.load_state_dict(saved["optimizer"])

train(model, optimizer)
train(resumed, resumed_optimizer)
torch.testing.assert_close(resumed.state_dict(), model.state_dict())
assert torch.equal(saved["history"][:4], history[:4])
