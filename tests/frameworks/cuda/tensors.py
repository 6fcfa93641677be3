"""Small pieces of ordinary PyTorch that cases share.

Kernels compute nothing on the stand-in, so these set and check values through copies.
"""

import torch
from torch import nn

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def raw(nbytes, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def data(value, count=1 << 16, device="cuda"):
    return torch.full((count,), float(value)).to(device)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def net():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 10)).cuda()


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    return loss


def warm_up(function, times=3):
    """Call a function on a side stream, as PyTorch asks before a capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(times):
            function()
    torch.cuda.current_stream().wait_stream(side)
