"""An indexer keeps each document's first hidden state as a view of all its hidden states."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

encoder = nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 64), nn.Tanh()).to(device)

index = []
with torch.no_grad():
    for _ in range(300):
        document = torch.randint(1000, (256,), device=device)
        hidden = encoder(document)  # allocated
        index.append(hidden[0])  # kept

similarity = torch.stack(index[1:]) @ index[0]
print("closest to the first document:", similarity.argmax().item() + 1)
