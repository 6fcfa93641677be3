"""A custom layer makes its parameters with `torch.empty` and initialises only the weight."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs, device=device))
        self.bias = nn.Parameter(torch.empty(outputs, device=device))  # allocated
        nn.init.xavier_uniform_(self.weight)

    def forward(self, nodes, adjacency):
        mixed = adjacency @ nodes @ self.weight
        return mixed + self.bias  # used


nodes = torch.randn(40, 16, device=device)
adjacency = torch.randn(40, 40, device=device).softmax(dim=1)
labels = torch.randint(4, (40,), device=device)
layer = GraphConvolution(16, 4)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for _ in range(10):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(layer(nodes, adjacency), labels)
    loss.backward()
    optimizer.step()
print(f"loss: {loss.item():.4f}")
