"""The generator drops a request's KV cache when the request finishes."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
VOCABULARY, WIDTH, PROMPT, NEW_TOKENS = 100, 128, 120, 8


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.caches = {}

    def forward(self, request, tokens, start):
        end = start + len(tokens)
        query, key, value = self.embed(tokens).chunk(3, dim=1)
        keys, values = self.caches[request]
        keys[start:end], values[start:end] = key, value
        weights = (query[-1:] @ keys[:end].T / WIDTH**0.5).softmax(dim=1)
        return self.head(weights @ values[:end]).argmax(dim=1)

    @torch.inference_mode()
    def generate(self, request, prompt):
        cache = torch.zeros(2, len(prompt) + NEW_TOKENS, WIDTH, device=device)
        self.caches[request] = cache
        tokens, start, reply = prompt, 0, []
        for _ in range(NEW_TOKENS):
            tokens, start = self(request, tokens, start), start + len(tokens)
            reply.append(tokens.item())
        del self.caches[request]
        return reply


generator = Generator().to(device)
for request in range(300):
    reply = generator.generate(request, torch.randint(VOCABULARY, (PROMPT,), device=device))
print("last reply:", reply)
