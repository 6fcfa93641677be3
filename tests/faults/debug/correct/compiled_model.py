"""`torch.compile` captures a whole model, which then gives the same gradients as without it."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(32, 1)

    def forward(self, inputs):
        hidden = self.first(inputs)
        features = hidden.new_empty(len(hidden), 32)
        features[:, :16] = hidden.sin()
        features[:, 16:] = hidden.cos()
        return self.second(features).square().mean()


model = Network().to(device)
for backend in ("eager", "aot_eager"):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(10):
        inputs = torch.randn(16, 8, device=device)
        gradients = torch.autograd.grad(compiled(inputs), model.first.weight)
        torch.testing.assert_close(
            gradients, torch.autograd.grad(model(inputs), model.first.weight)
        )
