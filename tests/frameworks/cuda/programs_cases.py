import torch

from tests.frameworks.cuda.tensors import data, holds


def graph():
    x, graph = data(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.clone().clone().clone()
    others = [data(7) for _ in range(50)]
    for value in (2, 3):
        x.copy_(data(value))
        graph.replay()
        assert holds(y, value)
    assert all(holds(other, 7) for other in others)
