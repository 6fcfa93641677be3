"""A model runs over a fixed-size batch, and only the rows that were written are used."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(device).eval()
batch = torch.empty(32, 16, device=device)

with torch.no_grad():
    for size in (5, 20, 11):
        requests = torch.randn(size, 16, device=device)
        batch[:size] = requests
        replies = model(batch)[:size]
        assert torch.allclose(replies, model(requests), atol=1e-5)

# The scores of unwritten keys are replaced before the softmax, so they affect nothing.
keys, query = torch.empty(32, 16, device=device), torch.randn(16, device=device)
keys[:10] = torch.randn(10, 16, device=device)
unused = torch.arange(32, device=device) >= 10
weights = (keys @ query).masked_fill(unused, -torch.inf).softmax(dim=0)
assert torch.allclose(weights[:10], (keys[:10] @ query).softmax(dim=0), atol=1e-5)
