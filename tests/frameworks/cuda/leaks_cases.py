"""PyTorch programs whose memory grows on the GPU. A comment marks the line of each leak."""

import collections

import torch
from torch import nn

_kept = []


def _model():
    return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1)).cuda()


def _batch():
    return torch.ones(64, 8, device="cuda")


def serving():
    model = _model()
    model[1].register_forward_hook(lambda module, inputs, output: _kept.append(output))
    with torch.no_grad():
        for _ in range(200):
            model(_batch())  # leak


def each_epoch():
    layer = _model()[0]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(3):
        outputs = []
        for _ in range(150):
            output = layer(_batch())  # leak
            output.sum().backward()
            optimizer.step()
            outputs.append(output.detach())


def slices():
    layer = _model()[0]
    with torch.no_grad():
        firsts = [layer(_batch())[0] for _ in range(300)]  # leak
    torch.stack(firsts)


def running_loss():
    model, total = _model(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(150):
        loss = model(_batch()).square().mean()
        loss.backward()
        optimizer.step()
        total = total + loss  # leak


def wanted_growth():
    model, recent, losses = _model(), collections.deque(maxlen=1000), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(150):
        recent.append(torch.ones(1 << 15, device="cuda"))
        loss = model(_batch()).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    _kept.extend(torch.ones(1 << 15, device="cuda") for _ in range(1000))
    torch.stack(_kept[:500])
    _kept.extend([recent, losses])
