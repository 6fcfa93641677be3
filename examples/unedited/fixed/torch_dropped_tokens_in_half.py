"""The output starts as zeros, so a dropped token passes through unchanged."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
EXPERTS, CAPACITY, WIDTH = 4, 14, 32

router = nn.Linear(WIDTH, EXPERTS).to(device, torch.float16)
experts = [nn.Linear(WIDTH, WIDTH).to(device, torch.float16) for _ in range(EXPERTS)]


@torch.inference_mode()
def mixture_of_experts(tokens):
    choice = router(tokens).argmax(dim=1)
    update = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        rows = torch.where(choice == number)[0][:CAPACITY]
        update[rows] = expert(tokens[rows])
    return tokens + update


output = mixture_of_experts(torch.randn(64, WIDTH, device=device).half())
print(f"norm: {output.float().norm().item():.2f}")
