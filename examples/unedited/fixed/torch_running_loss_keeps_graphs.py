"""The running loss is summed as a Python number."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held_out = torch.randn(64, 8, device=device)


def loss_on(inputs):
    outputs = model(inputs)
    return nn.functional.mse_loss(outputs, inputs.sum(dim=1, keepdim=True))


running_loss = 0.0
for step in range(1, 301):
    optimizer.zero_grad()
    loss_on(torch.randn(32, 8, device=device)).backward()
    optimizer.step()
    running_loss += loss_on(held_out).item()
    if step % 100 == 0:
        print(f"step {step}: mean held-out loss {running_loss / step:.4f}")
