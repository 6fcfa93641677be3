"""A server's forward hook, meant for one calibration pass, records every later request."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 4)).to(device).eval()


@torch.no_grad()
def classify(batch):
    logits = model(batch)  # allocated
    return logits.argmax(dim=1).tolist()


activations = []
model[1].register_forward_hook(lambda module, inputs, output: activations.append(output))  # kept
classify(torch.randn(24, 16, device=device))
print(f"largest activation: {activations[0].max().item():.3f}")

flagged = 0
for _ in range(400):
    flagged += classify(torch.randn(24, 16, device=device)).count(0)
print("flagged:", flagged)
