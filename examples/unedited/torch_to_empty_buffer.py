"""After `to_empty`, a checkpoint fills the weights but not a buffer that it does not store."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class TimeEmbedding(nn.Module):
    def __init__(self, width):
        super().__init__()
        frequencies = 1000 ** -torch.linspace(0, 1, width)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.project = nn.Linear(width, width)

    def forward(self, times):
        angles = torch.outer(times, self.frequencies)  # used
        return self.project(angles.sin())


checkpoint = TimeEmbedding(32).state_dict()

with torch.device("meta"):
    model = TimeEmbedding(32)
model.to_empty(device=device)  # allocated
model.load_state_dict(checkpoint)

with torch.no_grad():
    embedded = model(torch.arange(10.0, device=device))
print(f"norm: {embedded.norm().item():.4f}")
