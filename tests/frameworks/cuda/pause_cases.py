"""PyTorch's own graphs across a pause."""

import torch

import arena_client as ac
from tests.frameworks.cuda.tensors import data, holds


def a_graph_replays_after_a_pause():
    with ac.spawn("cuda:0", timeout=60) as arena, arena.use("torch"):
        source, graph = data(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = source.clone().clone()
        for value in (2, 3):
            source.copy_(data(value))
            with arena.paused():
                assert arena.stats().reserved_bytes == 0
            graph.replay()
            assert holds(result, value)
