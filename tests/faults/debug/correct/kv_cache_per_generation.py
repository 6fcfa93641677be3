"""A KV cache grows with each token, and is dropped when its generation ends."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
HEADS, WIDTH = 16, 64

embed = nn.Embedding(50, 3 * HEADS * WIDTH, device=device)
head = nn.Linear(HEADS * WIDTH, 50, device=device)


class ConcatenatedCache:
    def __init__(self):
        self.entries = torch.empty(2, HEADS, 0, WIDTH, device=device)

    def append(self, entry):
        self.entries = torch.cat([self.entries, entry], dim=2)
        return self.entries


class PreallocatedCache:
    def __init__(self):
        self.entries, self.length = torch.empty(2, HEADS, 256, WIDTH, device=device), 0

    def append(self, entry):
        self.length += 1
        self.entries[:, :, self.length - 1 : self.length] = entry
        return self.entries[:, :, : self.length]


@torch.inference_mode()
def generate(first, length, make_cache):
    cache, tokens = make_cache(), [first]
    for _ in range(length):
        projected = embed(torch.tensor(tokens[-1], device=device)).view(3, HEADS, 1, WIDTH)
        keys, values = cache.append(projected[1:])
        context = scaled_dot_product_attention(projected[0], keys, values)
        tokens.append(head(context.flatten()).argmax().item())
    return tokens


for first, length in enumerate((40, 80, 160)):
    assert generate(first, length, ConcatenatedCache) == generate(first, length, PreallocatedCache)
