"""Training runs whose results must not depend on the allocator. Each returns a digest of them."""

import hashlib
import importlib

import torch
from torch import nn

from tests.frameworks.cuda.machine import on_standin
from tests.frameworks.cuda.tensors import net, step, warm_up


def _start():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # it would hide what poison shows


def _digest(tensors):
    values = torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])
    assert on_standin() or values.isfinite().all()
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def _train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    return sum(step(model, optimizer, batch).detach() for batch in batches)


def _batches(*shape, count=8):
    return (torch.randn(*shape).cuda() for _ in range(count))


def mixed_precision():
    _start()
    model, scaler = net(), torch.amp.GradScaler(init_scale=2.0)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in _batches(64, 256):
        with torch.autocast("cuda"):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return _digest(model.parameters())


def transformer_encoder():
    _start()
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(64, 3)).cuda()
    batches = (torch.randn(4, length, 64).cuda() for length in (16, 50, 7, 128, 33, 64))
    return _digest([_train(model, batches), *model.parameters()])


def convolutions():
    _start()
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)
    model = nn.Sequential(*layers).cuda()
    return _digest([_train(model, _batches(4, 3, 32, 32)), *model.state_dict().values()])


def dropout_in_a_graph():
    _start()
    model, batch, graph = net(), torch.randn(64, 256).cuda(), torch.cuda.CUDAGraph()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    warm_up(lambda: step(model, optimizer, batch))
    with torch.cuda.graph(graph):
        loss = step(model, optimizer, batch).detach()
    losses = []
    for each in _batches(64, 256):
        batch.copy_(each)
        graph.replay()
        losses.append(loss.clone())
    return _digest([*losses, *model.parameters()])


def prefetching():
    _start()
    model, loader = net(), torch.cuda.Stream()

    def batches():
        for _ in range(16):
            with torch.cuda.stream(loader):
                batch = torch.randn(512, 256).pin_memory().cuda(non_blocking=True) * 2
            torch.cuda.current_stream().wait_stream(loader)
            batch.record_stream(torch.cuda.current_stream())
            yield batch

    return _digest([_train(model, batches()), *model.parameters()])


def fsdp2():
    """FSDP2 makes gradients on one stream and reads them on another, with no record_stream."""
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    _start()
    if on_standin():  # NCCL cannot run there
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    backend = "fake" if on_standin() else "nccl"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    model = net()
    for module in (model[0], model[3], model):
        fully_shard(module)
    loss = _train(model, _batches(64, 256))
    digest = _digest([loss, *(each.to_local() for each in model.parameters())])
    distributed.destroy_process_group()
    return digest


def two_gpus():
    _start()
    first, second = nn.Linear(256, 512).to("cuda:0"), nn.Linear(64, 10).to("cuda:1")
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.AdamW(parameters)
    for batch in _batches(64, 256):
        optimizer.zero_grad()
        second(first(batch).t()[::2].to("cuda:1")).square().mean().backward()  # a kernel copies it
        optimizer.step()
    return _digest([*parameters, parameters[0].to("cuda:1")])
