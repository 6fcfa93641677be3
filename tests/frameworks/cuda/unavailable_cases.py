"""Ordinary PyTorch programs that use what only PyTorch's own allocator can do.

Each uses its feature twice, and returns whether the feature worked.
"""

from multiprocessing.reduction import ForkingPickler
from unittest import mock

import torch

from tests.frameworks.cuda.tensors import MIB, data, holds, net, raw


def _compiled_code_replays_graphs(**options):
    model, batch = net(), torch.randn(64, 256, device="cuda")
    compiled, replay = torch.compile(model, **options), torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as spy:
        spy.side_effect = replay
        for _ in range(5):
            model.zero_grad()
            compiled(batch).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    return spy.called


def compile_cudagraphs():
    return _compiled_code_replays_graphs(backend="cudagraphs")


def compile_reduce_overhead():
    return _compiled_code_replays_graphs(mode="reduce-overhead")


def mem_pool():
    for _ in range(2):
        try:
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool):
                x = raw(MIB)
            worked = bool(pool.snapshot()) and x.nbytes == MIB
        except RuntimeError:
            worked = False
    assert holds(data(1), 1)
    return worked


def _receive(tensors, answers):
    answers.put(all(holds(tensors.get(), 4) for _ in range(2)))


def tensor_ipc():
    context = torch.multiprocessing.get_context("fork")
    tensors, answers = context.SimpleQueue(), context.Queue()
    receiver = context.Process(target=_receive, args=(tensors, answers), daemon=True)
    receiver.start()
    x, refusals = data(4), 0
    for _ in range(2):
        try:
            tensors.put(x)
        except RuntimeError as error:
            assert "another process" in str(error)
            refusals += 1
    assert ForkingPickler.dumps(torch.ones(1))  # CPU tensors can always be shared
    return not refusals and answers.get(timeout=100)
