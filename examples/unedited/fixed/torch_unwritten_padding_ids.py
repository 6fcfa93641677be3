"""The padding holds the id 0."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def collate(sentences):
    longest = max(len(sentence) for sentence in sentences)
    ids = torch.zeros(len(sentences), longest, dtype=torch.long, device=device)
    for row, sentence in enumerate(sentences):
        ids[row, : len(sentence)] = sentence
    return ids


embedding = nn.Embedding(100, 16, padding_idx=0, device=device)
sentences = [torch.randint(1, 100, (length,), device=device) for length in (12, 7, 9, 3)]
ids = collate(sentences)
vectors = embedding(ids)
print(f"norm: {vectors.sum(dim=1).norm().item():.4f}")
